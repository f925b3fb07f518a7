"""Computes the reward that needs no LLM: whether an answer reports the same values as the recorded answer."""

import re
from collections.abc import Iterable

from counterturn.envs.benchmarks.toolbench.tasks import Task

SCALAR = re.compile(r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|(-?\d+(?:\.\d+)?))(\s*:)?""")
"""Matches a string or a number, and the colon if it is a key.

Responses are JSON or Python literals, often cut short.
"""
ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt])")
WORD = re.compile(r"[\u3040-\u9fff]|\d+\.\d+|[^\W_\u3040-\u9fff]+")
"""Chinese and Japanese have no spaces, so each of their characters is a word."""
SHORTEST = 2
"""Values with fewer characters are ignored. A single digit is as likely to number a list as to come from a response."""


def stated(answer: str, responses: Iterable[str], query: str) -> set[str]:
    """Returns the values in the responses that the answer repeats, except those that the query already holds."""
    said = f" {_words(answer)} "
    given = f" {_words(query)} "
    values = (value for response in responses for value in _values(response))
    return {value for value in values if f" {value} " in said and f" {value} " not in given}


def facts_of(task: Task) -> set[str]:
    """Returns the values that the recorded answer took from the responses of the recorded solution."""
    responses = (task.recorded[request.id] for request in task.solution)
    return stated(task.answer, (response.text for response in responses if response.is_evidence), task.query)


def agreement(task: Task, answer: str, obtained: Iterable[str], others: Iterable[str]) -> float:
    """Returns the F1 between the values that the answer took from the `obtained` responses and the task's facts.

    Recall alone would pay in full for a copy of every response. `others` are responses to other arguments. Each of
    their values in the answer cancels a right one, so that a list of candidates earns 0.
    """
    facts = facts_of(task)
    found = stated(answer, obtained, task.query)
    guessed = stated(answer, others, f"{task.query} {task.answer}")
    # A word within a value that was found is no guess.
    guessed = {value for value in guessed if not any(f" {value} " in f" {longer} " for longer in found)}
    return 2 * max(0, len(found & facts) - len(guessed)) / (len(found) + len(guessed) + len(facts))


def _values(response: str) -> set[str]:
    scalars = ("".join(groups[:3]) for groups in SCALAR.findall(response) if not groups[3])
    texts = (ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", scalar) for scalar in scalars)
    return {words for words in map(_words, texts) if len(words) >= SHORTEST}


def _words(text: str) -> str:
    return " ".join(WORD.findall(text.casefold()))
