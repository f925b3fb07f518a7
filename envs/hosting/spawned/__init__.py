"""Marks the folder that `user_code.py` puts on `sys.path` for the processes that a user's code spawns."""
