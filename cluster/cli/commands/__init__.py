"""Defines the commands. Each imports what it needs when it runs, so that `--help` loads neither torch nor Ray."""
