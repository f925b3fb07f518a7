"""Implements ScienceWorld, in which the policy does a school science experiment in a house described in text."""
