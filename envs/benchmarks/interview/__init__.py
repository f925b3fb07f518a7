"""Asks for a few fields of a hidden row of a table, and then predicts another."""
