"""Runs each episode of a user's agent in a process of its own. Start at `launcher`.

`launcher` runs in the sandbox. The other modules run under the agent's interpreter, with the standard library of
Python 3.10 alone.
"""
