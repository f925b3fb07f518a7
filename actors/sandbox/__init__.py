"""The actor that hosts environments."""
