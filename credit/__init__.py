"""Turns a group of episodes into an advantage for each turn. To write a credit method, start at `Method`."""

from counterturn.credit.constraints import Constraints
from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Examiner, Scorer
from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Guidance, Head, Meaning, Probe, Scored, ValueHead
from counterturn.credit.core.standardize import standardize

__all__ = [
    "Branch",
    "Constraints",
    "Credit",
    "Examiner",
    "Guidance",
    "Head",
    "Meaning",
    "Method",
    "Probe",
    "Scored",
    "Scorer",
    "ValueHead",
    "standardize",
]
