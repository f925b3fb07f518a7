"""Runs a user's agent, written against OpenAI's client, as an environment."""
