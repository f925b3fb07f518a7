"""Adapts environments that were written for other libraries."""
