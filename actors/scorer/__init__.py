"""The actor that hosts scorers, which are small models that credit methods query."""
