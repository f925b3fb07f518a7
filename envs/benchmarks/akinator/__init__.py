"""Implements Akinator, in which the policy identifies a row of a table by asking yes/no questions."""
