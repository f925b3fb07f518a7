"""The one rule by which methods combine."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.checks import check_method, checked_branch
from counterturn.credit.core.examiner import Scorer, ScorerLesson
from counterturn.credit.core.origins import played_branches
from counterturn.credit.core.protocol import Credit, Guidance, Head, Method, Probe, Requirement, Scored, forfeited
from counterturn.credit.core.standardize import Floats
from counterturn.credit.methods.grpo import GRPO
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import RunError, require
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.tracebacks import users_errors

METHODS = {
    "constraints": "counterturn.credit.constraints:Constraints",
    "cvt": "counterturn.credit.methods.cvt.method:CVT",
    "dr_grpo": "counterturn.credit.methods.dr_grpo:DrGRPO",
    "fork": "counterturn.credit.methods.fork:Fork",
    "gigpo": "counterturn.credit.methods.gigpo:GiGPO",
    "grpo": "counterturn.credit.methods.grpo:GRPO",
    "ica": "counterturn.credit.methods.ica:ICA",
    "igpo": "counterturn.credit.methods.igpo:IGPO",
    "infopo": "counterturn.credit.methods.infopo:InfoPO",
    "length_penalty": "counterturn.credit.methods.length_penalty:LengthPenalty",
    "rloo": "counterturn.credit.methods.rloo:RLOO",
    "self_guide": "counterturn.credit.methods.self_guide:SelfGuide",
}

Questions = dict[str, list[Probe]]
"""Each method's probes of one group, by the method's name."""


def is_scored(episode: Episode) -> bool:
    return episode.end != "failed" and bool(episode.turns)


def without_failures(group: Group) -> Group:
    """The group as methods see it."""
    return replace(group, episodes=[episode for episode in group.episodes if is_scored(episode)])


class CreditPipeline:
    """Rewards are reshaped first. One method gives the base advantage, GRPO by default, and the others add to it."""

    def __init__(self, methods: Mapping[str, Method]) -> None:
        bases = [name for name, method in methods.items() if method.gives_base]
        require(len(bases) <= 1, f"credit.method: {' and '.join(bases)} each give the base advantage. Choose one.")
        self.methods = dict(methods) if bases else {"grpo": GRPO(), **methods}
        self.statistics: dict[str, Counter[str]] = {name: Counter() for name in self.methods}
        """What this process has gathered in this step."""
        ways = {name: way for name, method in methods.items() if (way := method.way_of_acting())}
        require(len(ways) <= 1, f"credit.method: {' and '.join(ways)} each name a way of acting. Choose one.")
        for name, method in methods.items():
            check_method(name, method)
        self.guidance: Guidance | None = next(iter(ways.values()), None)
        self.heads: dict[str, Head] = {
            name: head for name, method in methods.items() if (head := method.auxiliary_head())
        }
        self.scorers: dict[str, Scorer] = {
            f"{name}.{own}": scorer
            for name, method in methods.items()
            for own, scorer in method.scorer_models().items()
        }
        self.examining = [name for name, method in methods.items() if type(method).examine is not Method.examine]

    @classmethod
    @users_errors()
    def build(cls, plugins: Mapping[str, Plugin]) -> "CreditPipeline":
        return cls({name: plugin.build(METHODS, Method) for name, plugin in plugins.items()})

    def requiring(self, requirement: Requirement) -> list[str]:
        return [name for name, method in self.methods.items() if requirement in method.requires()]

    def begin(self, step: int, steps: int) -> None:
        for name, method in self.methods.items():
            self.statistics[name].clear()
            method.on_step(step, steps)

    def measure(self, groups: Iterable[Group]) -> dict[str, Counter[str]]:
        """This rank's share of what `on_batch` takes."""
        sums: dict[str, Counter[str]] = {name: Counter() for name in self.methods}
        for group in groups:
            for name, method in self.methods.items():
                sums[name].update(method.batch_statistics(group))
        return sums

    def on_batch(self, ranks: Sequence[Mapping[str, Counter[str]]]) -> None:
        for name, method in self.methods.items():
            method.on_batch(_total(name, ranks))

    def branches(self, group: Group) -> list[tuple[str, Branch]]:
        asked = [(name, own) for name in self.requiring("fork") for own in self.methods[name].branches(group)]
        return self.checked(asked, group)

    def checked(self, asked: Sequence[tuple[str, Branch]], group: Group) -> list[tuple[str, Branch]]:
        return [(name, checked_branch(name, self.methods[name], own, group)) for name, own in asked]

    def lessons(self, group: Group) -> dict[str, Sequence[ScorerLesson]]:
        taught = {
            f"{name}.{own}": all_of
            for name, method in self.methods.items()
            for own, all_of in method.scorer_lessons(group).items()
        }
        for name, lessons in taught.items():
            if not (name in self.scorers and self.scorers[name].lr and all(0 <= own <= 1 for _, own in lessons)):
                raise RunError(f"Lessons for {name} need a scorer of that name with an lr, and answers from 0 to 1.")
        return taught

    def probes(self, group: Group) -> Questions:
        return {name: method.probes(group) for name, method in self.methods.items()}

    def credit(
        self,
        group: Group,
        questions: Questions,
        actions: Sequence[Floats],
        answers: Sequence[Floats],
        head_kls: Mapping[str, Floats] | None = None,
    ) -> Credit:
        """`answers` follow the probes of `questions` in order."""
        rewards = np.array([episode.reward for episode in group.episodes], dtype=np.float64)
        # Guidance goes last, since Self-Guide bounds its labels by the rewards that it is given.
        for method in sorted(self.methods.values(), key=lambda method: method.way_of_acting() is not None):
            rewards = method.reshape(group, rewards)
        # A forfeit is short, and no reshaping may make it better than playing on and losing.
        rewards = np.where(forfeited(group), rewards.min(initial=np.inf), rewards)
        remaining = iter(answers)
        advantage = np.zeros(sum(len(episode.turns) for episode in group.episodes))
        parts: dict[str, Floats] = {}
        details: dict[str, Sequence[Any]] = {}
        for name, method in self.methods.items():
            own = [(probe, next(remaining)) for probe in questions[name]]
            scored = Scored(
                group=group,
                rewards=rewards,
                actions=actions if own else (),
                answers=own,
                branches=played_branches(group, name),
                head_kl=(head_kls or {}).get(name),
            )
            credit = method.credit(scored)
            if not isinstance(credit, Credit):
                raise RunError(f"The method {name} must return a Credit from credit(), and returned {credit!r:.80}.")
            shapes = [np.shape(values) for values in (credit.advantage, *credit.parts.values())]
            if {*shapes, *((len(values),) for values in credit.details.values())} != {advantage.shape}:
                raise RunError(f"The method {name} must give one value for each of the {len(advantage)} turns.")
            if not np.isfinite(credit.advantage).all():
                raise RunError(f"The method {name} gave an advantage that is not finite.")
            advantage += credit.advantage
            parts |= {f"{name}_{part}" if part in parts else part: values for part, values in credit.parts.items()}
            details |= {f"{name}_{key}" if key in details else key: values for key, values in credit.details.items()}
            self.statistics[name].update(credit.statistics)
        return Credit(advantage, parts, details=details)

    def advance(self, step: int, ranks: Sequence[Mapping[str, Counter[str]]]) -> None:
        """Moves each method's state on, from the `statistics` of every rank."""
        for name, method in self.methods.items():
            method.advance(step, _total(name, ranks))
        self.statistics = {name: Counter() for name in self.methods}


def _total(method: str, ranks: Sequence[Mapping[str, Counter[str]]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for rank in ranks:
        total.update(rank[method])
    return total


def by_episode(group: Group, credit: Credit) -> list[list[dict[str, Any]]]:
    """`advantage`, `parts` and any `details` of each turn of each episode. Failed episodes get an empty list."""

    def of_turn(index: int) -> dict[str, Any]:
        parts = {name: float(part[index]) for name, part in credit.parts.items() if not np.isnan(part[index])}
        details = {name: own[index] for name, own in credit.details.items() if own[index] is not None}
        return {"advantage": float(credit.advantage[index]), "parts": parts} | ({"details": details} if details else {})

    turns = map(of_turn, range(len(credit.advantage)))
    return [[next(turns) for _ in episode.turns] if is_scored(episode) else [] for episode in group.episodes]
