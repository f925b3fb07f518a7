"""Reads and answers the three APIs that agents speak. Each reduces a call to the same `Request`."""
