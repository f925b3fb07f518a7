"""Adapts the eight gyms of UserRL, which are played through the upstream packages."""
