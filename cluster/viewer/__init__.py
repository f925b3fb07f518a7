"""Serves or exports the web page that shows a run's curves, its episodes and each turn's credit."""
