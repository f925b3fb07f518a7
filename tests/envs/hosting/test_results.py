"""What an environment returns is stored if it is an ordinary value, and refused at once if it is not."""

import datetime
import decimal
import enum
import json
import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from counterturn.actors.rollout.stats import RolloutStats
from counterturn.envs import Episode, Group, Step, Turn
from counterturn.envs.data.store import read_episodes, write_episodes
from counterturn.envs.hosting.results import checked


class Kind(enum.StrEnum):
    READ = "read"


@dataclass
class Place:
    x: int = 1


ORDINARY = [
    (2**80, 2**80),
    (-(2**63) - 1, -(2**63) - 1),
    (16**5000, "0x1" + "0" * 5000),
    ("a\ud83db\x00", "a\ufffdb\x00"),
    ("\ud83d\ude00", "😀"),
    (math.nan, math.nan),
    (-math.inf, -math.inf),
    (np.float32(0.5), 0.5),
    (np.longdouble(0.5), 0.5),
    (np.uint64(2**64 - 1), 2**64 - 1),
    (np.bool_(True), True),
    (np.str_("a"), "a"),
    (np.eye(2, dtype=int), [[1, 0], [0, 1]]),
    ({3: 1, None: 2, (1, 2): 3, np.int8(4): 4, "\udc00": 5}, {"3": 1, "null": 2, "[1, 2]": 3, "4": 4, "\ufffd": 5}),
    ({"b", "a"}, ["a", "b"]),
    ({"a": 1}.keys(), ["a"]),
    (range(2), [0, 1]),
    (b"a\xff", "a\\xff"),
    (datetime.date(2026, 1, 2), "2026-01-02"),
    (decimal.Decimal("1.10"), "1.10"),
    (Fraction(1, 4), 0.25),
    (Path("a/b"), "a/b"),
    (Kind.READ, "read"),
    (Place(), {"x": 1}),
]


def test_ordinary_values_reach_the_run_folder(tmp_path):
    step = checked("step", Step(info={"values": [given for given, _ in ORDINARY]}))
    group = Group(episodes=[Episode(prompt=[], turns=[Turn(message={}, info=step.info)])])
    write_episodes(tmp_path / "episodes.parquet", 1, [(Group.unpack(group.pack()), [[]])])
    ((stored, _),) = read_episodes(tmp_path / "episodes.parquet")
    values = stored.episodes[0].turns[0].info["values"]
    assert list(map(json.dumps, values)) == [json.dumps(expected) for _, expected in ORDINARY]


def test_a_metric_that_is_not_finite_is_left_out_of_the_mean():
    reported = [np.float32(0.5), math.nan, math.inf, None, 10**400, 1]
    values = [checked("step", Step(metrics={"gap": gap})).metrics["gap"] for gap in reported]
    episode = Episode(prompt=[], turns=[Turn(message={})], metrics={"gap": values})
    assert RolloutStats.of(Group(episodes=[episode])).means()["env_gap"] == 0.75


def circular():
    info = {}
    info["self"] = info
    return info


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"reward": math.nan}, "not finite"),
        ({"reward": 1e300}, "larger than"),
        ({"reward": None}, "must be a number"),
        ({"info": [1]}, "info must be a dict"),
        ({"info": circular()}, "holds itself"),
        ({"info": {"lock": object()}}, "not JSON"),
        ({"info": {"all": range(10**15)}}, "larger than"),
        ({"info": {"all": np.broadcast_to(0, (10**6, 10**6))}}, "larger than"),
        ({"observation": [{"role": "user", "content": "x" * 2**20}] * 17}, "larger than"),
        ({"observation": [{"role": None, "content": ""}]}, "Messages must be"),
        ({"observation": None}, "Messages must be"),
    ],
)
def test_what_cannot_be_stored_is_refused_with_its_cause(fields, words):
    with pytest.raises((TypeError, ValueError), match=words):
        checked("step", Step(**fields))
