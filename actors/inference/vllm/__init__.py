"""The engine that generates with vLLM."""
