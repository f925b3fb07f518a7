"""Carries calls between actors, and tracks which actors are alive."""
