"""Implements web research, in which the policy answers a question with a search engine and a browser."""
