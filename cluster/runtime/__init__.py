"""Starts, restarts and stops the actors, on Ray or in this process."""
