"""Implements ALFWorld (arXiv 2010.03768), household tasks in text, on the upstream engine."""
