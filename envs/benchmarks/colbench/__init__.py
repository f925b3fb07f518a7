"""Implements ColBench, in which the policy questions a user and then writes a function or a web page for them."""
