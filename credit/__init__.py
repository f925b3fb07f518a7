"""From a group of episodes to an advantage for each turn."""

from counterturn.credit.protocol import Credit, Method, Probe, Scored
from counterturn.credit.standardize import standardize

__all__ = ["Credit", "Method", "Probe", "Scored", "standardize"]
