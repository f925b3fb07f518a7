"""The embedded engine, which generates with transformers and needs no vLLM."""
