"""Guess a row of a table by asking yes/no questions."""
