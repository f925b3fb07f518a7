"""Fetches, renders and caches the pages that the research agent visits."""
