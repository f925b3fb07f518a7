"""Defines what a credit method is, and the arithmetic that methods share."""
