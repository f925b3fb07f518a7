"""Holds the environment for single-turn tasks: a table of prompts, scored by reward functions of TRL or verl."""
