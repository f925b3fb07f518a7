"""The policy replica, which generates tokens with vLLM or with transformers."""
