"""Imports a user's environment, checks what it returns, and runs it under another interpreter if asked."""
