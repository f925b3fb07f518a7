"""Carry out a school science experiment in a house that is described in text."""
