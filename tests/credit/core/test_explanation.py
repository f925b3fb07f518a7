"""What methods say about their credit, and how it is stored."""

from dataclasses import dataclass

import pytest

from counterturn.credit import Meaning, Method
from counterturn.credit.core.explanation import explanation
from counterturn.envs import Episode, Group, Turn
from counterturn.envs.core.errors import RunError
from counterturn.envs.data.store import read_episodes, read_explanation, write_episodes


@dataclass
class Silent(Method):
    weight: float = 1.0


@dataclass
class Brevity(Method):
    """Favours short
    actions.

    This paragraph is for programmers.
    """

    def explain(self):
        return {"length": Meaning("The action's length.", absent="It was empty.")}


def test_a_files_metadata_holds_each_methods_sentences_and_its_turns_their_terms(tmp_path):
    credit = {"advantage": 1.0, "parts": {}, "terms": {"silent": 0.25, "brevity": 0.75}}
    group = Group(episodes=[Episode(prompt=[], turns=[Turn(message={})])])
    explained = explanation({"silent": Silent(), "brevity": Brevity()})
    write_episodes(path := tmp_path / "episodes.parquet", 1, [(group, [[credit]])], explained)
    length = {"text": "The action's length.", "absent": "It was empty."}
    assert read_explanation(path) == [
        {"name": "silent", "text": "", "meanings": {}},
        {"name": "brevity", "text": "Favours short actions.", "meanings": {"length": length}},
    ]
    assert next(read_episodes(path))[1] == [[credit]]


@pytest.mark.parametrize("meanings", [None, {"length": "The action's length."}])
def test_a_meaning_of_another_type_is_refused(meanings):
    method = Silent()
    method.explain = lambda: meanings
    with pytest.raises(RunError, match="silent must return a Meaning"):
        explanation({"silent": method})
