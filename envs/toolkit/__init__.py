"""Holds parts that several environments share, such as search and the parsing of tool calls."""
