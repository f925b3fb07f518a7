"""Validates the LLM replies that the gyms ask for.

Each `Shape` takes a reply's JSON fields and returns those that the gym reads, or raises `ValueError`.
"""

import json
import re
from collections.abc import Callable, Sequence

from counterturn.envs.benchmarks.usergym.actions import encodable
from counterturn.envs.core.replies import Fields, field, read_json, read_number
from counterturn.envs.core.speech import says_nothing

Shape = Callable[[Fields], Fields]

STANCES = ("Strongly Agree", "Agree", "Partly Agree", "Neutral", "Partly Disagree", "Disagree", "Strongly Disagree")
SYNONYMS = {"true": "yes", "false": "no", "yes": "true", "no": "false"}


def restated(text: str, shape: Shape, graded: str = "") -> str:
    """Returns the fields that `shape` takes from a reply as bare JSON, since the gyms can parse nothing else."""
    return encodable(json.dumps(read_json(text, shape, graded), ensure_ascii=False))


def speech(reply: Fields) -> Fields:
    """Reads the simulated user's message, which must not be empty."""
    if not isinstance(text := field(reply, "response"), str) or not text.strip():
        raise ValueError('"response" holds no text')
    return {"response": text}


def yes_or_no(reply: Fields) -> Fields:
    """Reduces the user's message to Yes, No or Maybe, since a user who is asked for the secret may well tell it."""
    word = re.match(r"\W*(yes|no)\b", speech(reply)["response"], re.IGNORECASE)
    return {"response": word[1].title() if word else "Maybe"}


def verdict(reply: Fields) -> Fields:
    """Reads a judge's Yes or No, and replaces its explanation, which can give the answer away."""
    judgment = _one_of(reply, "judgment", ("Yes", "No"))
    return {"judgment": judgment, "feedback": "Right." if judgment == "Yes" else "That is not it.", "reasoning": ""}


def rubric(points: int, reply: Fields) -> Fields:
    """Reads a score between 0 and 1 for each of a rubric's `points`."""
    scores = field(reply, "scores")
    if not isinstance(scores, list) or len(scores) != points or not all(isinstance(score, dict) for score in scores):
        raise ValueError(f'"scores" is not a list of {points} objects')
    return {"scores": [{"score": read_number(score, 1)} for score in scores]}


def coverage(reply: Fields) -> Fields:
    """Reads which of Intention's missing details a question covers, and whether it is related to the task."""
    indices = field(reply, "covered_detail_indices")
    if not isinstance(indices, list):
        raise ValueError('"covered_detail_indices" is not a list')
    related = _one_of({"is_task_related": True} | reply, "is_task_related", ("True", "False")) == "True"
    return {"covered_detail_indices": sorted({int(str(index)) for index in indices}), "is_task_related": related}


def stance(reply: Fields) -> Fields:
    """Reads the message of Persuade's user, and their stance as one of `STANCES`."""
    return speech(reply) | {"stance": _one_of(reply, "stance", STANCES)}


def alignment(reply: Fields) -> Fields:
    """Reads whether a search in Travel fits the trip, and if so which part of it."""
    judgement = _one_of(reply, "alignment_judgement", ("True", "False", "N/A"))
    aspect = _word(reply, "alignment_aspect") if judgement == "True" else ""
    return {"alignment_judgement": judgement, "alignment_aspect": aspect}


def question_type(reply: Fields) -> Fields:
    """Reads the type of a question in Travel, and for type 2 the preference that it asks about."""
    kind = _one_of(reply, "type", ("1", "2", "3", "4"))
    return {"type": kind, "preference_id": _word(reply, "preference_id") if kind == "2" else ""}


def _one_of(reply: Fields, key: str, choices: Sequence[str]) -> str:
    given = str(field(reply, key)).strip(" .*").casefold().replace("_", " ")
    for choice in choices:
        if choice.casefold() in (given, SYNONYMS.get(given)):
            return choice
    raise ValueError(f'"{key}" is none of {", ".join(choices)}')


def _word(reply: Fields, key: str) -> str:
    if not isinstance(word := field(reply, key), str) or says_nothing(word):
        raise ValueError(f'"{key}" is missing')
    return word
