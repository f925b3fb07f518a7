"""Combines the methods that a recipe names into one advantage for each turn.

    rewards [episodes] = the episodes' rewards, passed through each method's `reshape`
    advantage [turns]  = the base method's `credit` + the sum of the other methods' `credit`

The base method is the one that sets `gives_base`, or GRPO if none does. See `Method` for how to write a method.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.checks import check_method, checked_branch
from counterturn.credit.core.examiner import Scorer, ScorerExample
from counterturn.credit.core.origins import played_branches
from counterturn.credit.core.protocol import Credit, Guidance, Head, Method, Probe, Requirement, Scored, forfeited
from counterturn.credit.core.standardize import Floats
from counterturn.credit.core.summing import CreditSum
from counterturn.credit.core.trained import trained_episode
from counterturn.credit.methods.grpo import GRPO
from counterturn.envs.core.episode import Episode, Group, Turn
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
"""The built-in methods, by their names in `credit.method`."""

ProbesByMethod = dict[str, list[Probe]]
"""Each method's probes of one group, by the method's name."""


def has_reward(episode: Episode) -> bool:
    """Returns whether an episode's reward counts: it has not failed, and has at least one turn."""
    return episode.end != "failed" and bool(episode.turns)


def is_scored(episode: Episode) -> bool:
    """Returns whether an episode gets credit: it has not failed, and has at least one turn that is trained."""
    return has_reward(episode) and any(turn.trained for turn in episode.turns)


def trained_group(group: Group) -> Group:
    """Returns the group as methods and losses see it, with only the episodes and the turns that get credit."""
    return replace(group, episodes=[trained_episode(episode) for episode in group.episodes if is_scored(episode)])


class CreditPipeline:
    """Owns one process's instances of a run's credit methods, calls their hooks and checks what they return.

    Exactly one of `methods` gives the base advantage, and at most one asks for guidance. Every group that it is given
    must have passed through `trained_group`.

    In each step the learner calls `begin`, then `probes` and `measure`, then `on_batch`, then `credit` for each group,
    then `advance`. A rollout worker calls `branches`, and the scorer actor calls `scorer_examples`.
    """

    def __init__(self, methods: Mapping[str, Method]) -> None:
        bases = [name for name, method in methods.items() if method.gives_base]
        require(len(bases) <= 1, f"credit.method: {' and '.join(bases)} each give the base advantage. Choose one.")
        self.methods = dict(methods) if bases else {"grpo": GRPO(), **methods}
        self.statistics: dict[str, Counter[str]] = {name: Counter() for name in self.methods}
        """Each method's `Credit.statistics`, summed over the groups that this process has credited in this step."""
        guiding = {name: guidance for name, method in methods.items() if (guidance := method.way_of_acting())}
        require(len(guiding) <= 1, f"credit.method: {' and '.join(guiding)} each ask for guidance. Choose one.")
        for name, method in methods.items():
            check_method(name, method)
        self.guidance: Guidance | None = next(iter(guiding.values()), None)
        self.heads: dict[str, Head] = {
            name: head for name, method in methods.items() if (head := method.auxiliary_head())
        }
        self.scorers: dict[str, Scorer] = {
            f"{name}.{scorer_name}": scorer
            for name, method in methods.items()
            for scorer_name, scorer in method.scorer_models().items()
        }
        self.examining = [name for name, method in methods.items() if type(method).examine is not Method.examine]
        """The names of the methods that override `examine`."""

    @classmethod
    @users_errors()
    def build(cls, plugins: Mapping[str, Plugin]) -> "CreditPipeline":
        """Builds the pipeline from a recipe's plug-ins, importing users' files where needed."""
        return cls({name: plugin.build(METHODS, Method) for name, plugin in plugins.items()})

    def requiring(self, requirement: Requirement) -> list[str]:
        """Returns the names of the methods that have this requirement."""
        return [name for name, method in self.methods.items() if requirement in method.requires()]

    def begin(self, step: int, steps: int) -> None:
        """Starts a step: clears `statistics`, and calls each method's `on_step`."""
        for name, method in self.methods.items():
            self.statistics[name].clear()
            method.on_step(step, steps)

    def measure(self, groups: Iterable[Group]) -> dict[str, Counter[str]]:
        """Returns each method's `batch_statistics`, summed over this rank's groups."""
        sums: dict[str, Counter[str]] = {name: Counter() for name in self.methods}
        for group in groups:
            for name, method in self.methods.items():
                sums[name].update(method.batch_statistics(group))
        return sums

    def on_batch(self, ranks: Sequence[Mapping[str, Counter[str]]]) -> None:
        """Calls each method's `on_batch` with the total of what `measure` returned on every rank."""
        for name, method in self.methods.items():
            method.on_batch(_total(name, ranks))

    def branches(self, group: Group) -> list[tuple[str, Branch]]:
        """Returns the checked branches that the methods ask for, each with its method's name."""
        asked = [(name, branch) for name in self.requiring("fork") for branch in self.methods[name].branches(group)]
        return self.checked(asked, group)

    def checked(self, asked: Sequence[tuple[str, Branch]], group: Group) -> list[tuple[str, Branch]]:
        """Returns the branches with plain integers, or raises `RunError` for one that cannot be rolled out."""
        return [(name, checked_branch(name, self.methods[name], branch, group)) for name, branch in asked]

    def scorer_examples(self, group: Group) -> dict[str, Sequence[ScorerExample]]:
        """Returns the group's training examples for each learned scorer, under the name `<method>.<scorer>`."""
        by_scorer = {
            f"{name}.{scorer_name}": examples
            for name, method in self.methods.items()
            for scorer_name, examples in method.scorer_lessons(group).items()
        }
        for name, examples in by_scorer.items():
            if not (name in self.scorers and self.scorers[name].lr and all(0 <= target <= 1 for _, target in examples)):
                raise RunError(
                    f"scorer_lessons for {name} need a scorer of that name with an lr, and answers from 0 to 1.",
                )
        return by_scorer

    def probes(self, group: Group) -> ProbesByMethod:
        """Returns each method's probes of the group. The caller scores them and passes both to `credit`."""
        return {name: method.probes(group) for name, method in self.methods.items()}

    def credit(
        self,
        group: Group,
        probes_by_method: ProbesByMethod,
        actions: Sequence[Floats],
        answers: Sequence[Floats],
        head_kls: Mapping[str, Floats] | None = None,
    ) -> Credit:
        """Reshapes the rewards, calls each method's `credit`, and returns the summed advantage [turns].

        `probes_by_method` is what `probes` returned. `answers` has the log-probabilities [tokens] of those probes
        in order. `actions` has the log-probabilities [tokens] of each turn's action, and may be empty if there is no
        probe. `head_kls` has an array [turns] for each method with a head.
        """
        rewards = np.array([episode.reward for episode in group.episodes], dtype=np.float64)
        # Guidance goes last, since Self-Guide bounds its labels by the rewards that it is given.
        for method in sorted(self.methods.values(), key=lambda method: method.way_of_acting() is not None):
            rewards = method.reshape(group, rewards)
        # A forfeit is short, and no reshaping may make it better than playing on and losing.
        rewards = np.where(forfeited(group), rewards.min(initial=np.inf), rewards)
        remaining = iter(answers)
        total = CreditSum(group)
        for name, method in self.methods.items():
            answered = [(probe, next(remaining)) for probe in probes_by_method[name]]
            scored = Scored(
                group=group,
                rewards=rewards,
                actions=actions if answered else (),
                answers=answered,
                branches=played_branches(group, name),
                head_kl=(head_kls or {}).get(name),
            )
            credit = method.credit(scored)
            total.add(name, credit)
            self.statistics[name].update(credit.statistics)
        return total.credit()

    def advance(self, step: int, ranks: Sequence[Mapping[str, Counter[str]]]) -> None:
        """Ends a step: calls each method's `advance` with the total of every rank's `statistics`."""
        for name, method in self.methods.items():
            method.advance(step, _total(name, ranks))
        self.statistics = {name: Counter() for name in self.methods}


def _total(method: str, ranks: Sequence[Mapping[str, Counter[str]]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for rank in ranks:
        total.update(rank[method])
    return total


def by_episode(group: Group, credit: Credit | None) -> list[list[dict[str, Any]]]:
    """Splits a group's credit into a list for each episode, with each turn's `advantage` and `parts`.

    A turn also has any `terms` and `details`. `group` is the recorded one. A failed episode gets an empty list, and a
    turn that is not trained gets an advantage of 0 and `trained: False`. Without `credit`, every advantage is 0.
    """
    indices = itertools.count()

    def of_turn(turn: Turn) -> dict[str, Any]:
        if not (turn.trained and credit):
            return {"advantage": 0.0, "parts": {}} | ({} if turn.trained else {"trained": False})
        index = next(indices)
        parts = {name: float(part[index]) for name, part in credit.parts.items() if not np.isnan(part[index])}
        details = {name: values[index] for name, values in credit.details.items() if values[index] is not None}
        terms = {name: float(term[index]) for name, term in credit.terms.items()}
        found = {"advantage": float(credit.advantage[index]), "parts": parts}
        return found | {key: value for key, value in (("details", details), ("terms", terms)) if value}

    return [list(map(of_turn, episode.turns)) if has_reward(episode) else [] for episode in group.episodes]
