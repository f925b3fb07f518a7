"""Implements twenty questions, in which the policy finds one of many numbers by yes/no questions."""
