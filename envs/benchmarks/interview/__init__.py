"""Implements the interview, in which the policy asks for a few fields of a hidden row and predicts another."""
