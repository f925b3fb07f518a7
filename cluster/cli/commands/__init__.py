"""Each command imports what it needs, so that `--help` loads neither torch nor Ray."""
