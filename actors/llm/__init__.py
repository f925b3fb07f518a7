"""The actor that serves helper LLMs, such as simulated users and judges."""
