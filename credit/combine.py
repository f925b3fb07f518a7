"""Combines the methods that a recipe names into one advantage for each turn.

    rewards [episodes] = the episodes' rewards, passed through each method's `reshape`
    advantage [turns]  = the base method's `credit` + the sum of the other methods' `credit`

The base method is the one that sets `gives_base`, or GRPO if none does. See `Method` for how to write a method.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.checks import check_hooks, check_method, checked_branch
from counterturn.credit.core.examiner import Scorer, ScorerExample
from counterturn.credit.core.origins import played_branches
from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Guidance, Head, Probe, Scored, ValueHead, forfeited
from counterturn.credit.core.standardize import Floats
from counterturn.credit.core.summing import CreditSum
from counterturn.credit.methods.grpo import GRPO
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import RunError, require
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.tracebacks import users_errors

METHODS = {
    "belief": "counterturn.credit.methods.belief:Belief",
    "constraints": "counterturn.credit.constraints:Constraints",
    "cvt": "counterturn.credit.methods.cvt.method:CVT",
    "distill": "counterturn.credit.methods.distill:Distill",
    "dr_grpo": "counterturn.credit.methods.dr_grpo:DrGRPO",
    "fork": "counterturn.credit.methods.fork:Fork",
    "gae": "counterturn.credit.methods.gae:GAE",
    "gigpo": "counterturn.credit.methods.gigpo:GiGPO",
    "grpo": "counterturn.credit.methods.grpo:GRPO",
    "ica": "counterturn.credit.methods.ica:ICA",
    "igpo": "counterturn.credit.methods.igpo:IGPO",
    "infopo": "counterturn.credit.methods.infopo:InfoPO",
    "length_penalty": "counterturn.credit.methods.length_penalty:LengthPenalty",
    "ragen": "counterturn.credit.methods.ragen:RAGEN",
    "rloo": "counterturn.credit.methods.rloo:RLOO",
    "self_guide": "counterturn.credit.methods.self_guide:SelfGuide",
    "tree": "counterturn.credit.methods.tree:Tree",
}
"""The built-in methods, by their names in `credit.method`."""

ProbesByMethod = dict[str, list[Probe]]
"""Each method's probes of one group, by the method's name."""
ScoredByMethod = dict[str, Scored]
Sums = dict[str, Counter[str]]
"""Each method's named numbers, summed over one rank's groups."""


class CreditPipeline:
    """Owns one process's instances of a run's credit methods, calls their hooks and checks what they return.

    Exactly one of `methods` gives the base advantage, and at most one asks for guidance. Every group that it is given
    must have passed through `trained_group`.

    In each step the learner calls `begin`, then `probes` and `measure`, then `on_batch`, then `left_out`, `scored` and
    `credit_of` for each group, then `advance`. A rollout worker calls `branches`, and the scorer actor calls
    `scorer_examples`.
    """

    def __init__(self, methods: Mapping[str, Method]) -> None:
        for name, method in methods.items():
            check_hooks(name, method)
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
        valuing = [name for name, head in self.heads.items() if isinstance(head, ValueHead)]
        require(len(valuing) <= 1, f"credit.method: {' and '.join(valuing)} each have a value head. Choose one.")
        self.valuing = next(iter(valuing), None)
        """The name of the method that has a value head, if any."""
        self._teachers = {name: teacher for name, method in methods.items() if (teacher := method.teacher_model())}
        require(len(set(self._teachers.values())) <= 1, "credit.method: the methods must name the same teacher.")
        self.teacher = next(iter(self._teachers.values()), None)
        self._filters = any(type(method).keeps is not Method.keeps for method in methods.values())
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

    def measure(self, groups: Iterable[Group]) -> Sums:
        """Returns each method's `batch_statistics`, summed over this rank's groups."""
        sums: Sums = {name: Counter() for name in self.methods}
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
        """Returns each method's probes of the group. The caller scores them and passes both to `scored`."""
        return {name: method.probes(group) for name, method in self.methods.items()}

    def left_out(self, group: Group) -> Credit | None:
        """Returns the empty credit of a group that some method does not keep, and None for a group to train on."""
        if all(method.keeps(group) for method in self.methods.values()):
            return None
        return CreditSum(group, kept=False).credit()

    def scored(
        self,
        group: Group,
        probes_by_method: ProbesByMethod,
        actions: Sequence[Floats],
        answers: Sequence[Floats],
        heads: Mapping[str, Floats] | None = None,
        teacher: Sequence[Floats] = (),
    ) -> ScoredByMethod:
        """Reshapes the rewards, and returns each method's share of what was computed about a group.

        `probes_by_method` is what `probes` returned. `answers` has the log-probabilities [tokens] of those probes
        in order. `actions` and `teacher` have those of each turn's action, and may be empty if no method needs them.
        `heads` has an array [turns] for each method with a head: its KL from the labels, or a value head's values.
        """
        rewards = np.array([episode.reward for episode in group.episodes], dtype=np.float64)
        # Guidance goes last, since Self-Guide bounds its labels by the rewards that it is given.
        for method in sorted(self.methods.values(), key=lambda method: method.way_of_acting() is not None):
            rewards = method.reshape(group, rewards)
        # A forfeit is short, and no reshaping may make it better than playing on and losing.
        rewards = np.where(forfeited(group), rewards.min(initial=np.inf), rewards)
        remaining = iter(answers)
        heads = heads or {}
        return {
            name: Scored(
                group=group,
                rewards=rewards,
                actions=actions if probes_by_method[name] or name in self._teachers else (),
                answers=[(probe, next(remaining)) for probe in probes_by_method[name]],
                branches=played_branches(group, name),
                head_kl=None if name == self.valuing else heads.get(name),
                values=heads.get(name) if name == self.valuing else None,
                teacher=teacher if name in self._teachers else (),
            )
            for name in self.methods
        }

    def measure_scored(self, groups: Iterable[ScoredByMethod]) -> Sums:
        """Returns the `scored_statistics` of each method that requires `scored_batch`, summed over these groups."""
        sums: Sums = {name: Counter() for name in self.methods}
        for scored in groups:
            for name in self.requiring("scored_batch"):
                sums[name].update(self.methods[name].scored_statistics(scored[name]))
        return sums

    def credit_of(self, scored: ScoredByMethod, ranks: Sequence[Sums] = ()) -> Credit:
        """Calls each method's `credit` for one group, and returns the sum.

        `ranks` holds what `measure_scored` returned on every rank. Without it, the group is the whole batch.
        """
        ranks = ranks or [self.measure_scored([scored])]
        total = CreditSum(next(iter(scored.values())).group, kept=True if self._filters else None)
        for name, method in self.methods.items():
            credit = method.credit(replace(scored[name], totals=_total(name, ranks)))
            total.add(name, credit, has_value_head=name == self.valuing)
            self.statistics[name].update(credit.statistics)
        return total.credit()

    def credit(
        self, group: Group, probes: ProbesByMethod, actions: Sequence[Floats], answers: Sequence[Floats]
    ) -> Credit:
        """Returns the credit of a group that is a batch by itself, for methods with no head and no teacher."""
        return self.credit_of(self.scored(group, probes, actions, answers))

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
