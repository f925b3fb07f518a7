"""From a group of episodes to an advantage for each turn."""

from counterturn.credit.constraints import Constraints
from counterturn.credit.examiner import Examiner, Scorer
from counterturn.credit.protocol import Branch, Credit, Guidance, Head, Method, Probe, Scored
from counterturn.credit.standardize import standardize

__all__ = [
    "Branch",
    "Constraints",
    "Credit",
    "Examiner",
    "Guidance",
    "Head",
    "Method",
    "Probe",
    "Scored",
    "Scorer",
    "standardize",
]
