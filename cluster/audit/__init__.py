"""Plays groups with forks, keeps them, and scores credit methods against them."""
