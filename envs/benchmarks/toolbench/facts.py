"""The reward that needs no LLM: whether an answer passes on the same values as the recorded answer did."""

import re
from collections.abc import Iterable

from counterturn.envs.benchmarks.toolbench.tasks import Task

SCALAR = re.compile(r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|(-?\d+(?:\.\d+)?))(\s*:)?""")
"""A string or a number, and the colon of a key. Responses are JSON or Python literals, and often cut short."""
ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt])")
WORD = re.compile(r"[\u3040-\u9fff]|\d+\.\d+|[^\W_\u3040-\u9fff]+")
"""Chinese and Japanese have no spaces, so each of their characters is a word."""
SHORTEST = 2
"""Characters. A single digit is as likely to number a list as to come from a response."""


def stated(answer: str, responses: Iterable[str], query: str) -> set[str]:
    """The values of the responses that the answer repeats, less those that the query gave away."""
    said, given = f" {_words(answer)} ", f" {_words(query)} "
    values = (value for response in responses for value in _values(response))
    return {value for value in values if f" {value} " in said and f" {value} " not in given}


def facts_of(task: Task) -> set[str]:
    responses = (task.recorded[request.id] for request in task.solution)
    return stated(task.answer, (own.text for own in responses if own.is_evidence), task.query)


def agreement(task: Task, answer: str, obtained: Iterable[str], others: Iterable[str]) -> float:
    """F1. Recall alone would pay in full for a copy of every response.

    `others` are responses to other arguments. Each of their values cancels a right one, so that a list of them earns 0.
    """
    facts, found = facts_of(task), stated(answer, obtained, task.query)
    guessed = stated(answer, others, f"{task.query} {task.answer}")
    # A word within a value that was found is no guess.
    guessed = {value for value in guessed if not any(f" {value} " in f" {own} " for own in found)}
    return 2 * max(0, len(found & facts) - len(guessed)) / (len(found) + len(guessed) + len(facts))


def _values(response: str) -> set[str]:
    scalars = ("".join(own[:3]) for own in SCALAR.findall(response) if not own[3])
    texts = (ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", own) for own in scalars)
    return {words for words in map(_words, texts) if len(words) >= SHORTEST}


def _words(text: str) -> str:
    return " ".join(WORD.findall(text.casefold()))
