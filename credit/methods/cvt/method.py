"""Implements CVT-RL (arXiv 2606.05263) as the sum of its parts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.constraints import Constraints, CostLimits
from counterturn.credit.core.examiner import Examiner, Scorer, ScorerExample
from counterturn.credit.core.model_name import ModelName
from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Head, Meaning, Scored
from counterturn.credit.methods.cvt.belief import Belief
from counterturn.credit.methods.cvt.pccc import PCCC
from counterturn.credit.methods.cvt.rewards import Rewards
from counterturn.credit.rewards.detector import Detector
from counterturn.credit.rewards.verifier import ENTAILMENT, Verifier, pair, windows
from counterturn.envs.core.episode import Group

BART = ModelName("facebook/bart-large-mnli")


@dataclass(kw_only=True)
class CVT(Method):
    """Adds each turn's counterfactual effect to the return of verifiable rewards, and subtracts the weighted costs.

        A = standardised return (`Rewards`) + pccc.weight × Δ̂ (`PCCC`) − Σ λ × centred cost (`Constraints`)

    It also trains the auxiliary head of `Belief`.
    """

    gives_base: ClassVar[bool] = True

    nli: ModelName = BART
    """This NLI model checks claims against their evidence, and changed turns at the gate. Empty uses none."""
    pccc: PCCC = field(default_factory=PCCC)
    rewards: Rewards = field(default_factory=Rewards)
    verifier: Verifier = field(default_factory=Verifier)
    detector: Detector = field(default_factory=Detector)
    belief: Belief = field(default_factory=Belief)
    constraints: CostLimits = field(default_factory=CostLimits)

    def __post_init__(self) -> None:
        self._constraints = Constraints(**vars(self.constraints), verifier=self.verifier, detector=self.detector)

    def requires(self) -> Collection[Requirement]:
        if not self.pccc.weight:
            return []
        return ["fork", "frozen"] if self.pccc.paired else ["fork", "frozen", "frozen_logprobs"]

    def scorer_models(self) -> Mapping[str, Scorer]:
        nli = {"nli": Scorer(model=self.nli, label="entailment")} if self.nli else {}
        return nli | (self.pccc.scorers() if self.pccc.weight else {})

    async def examine(self, group: Group, examiner: Examiner) -> None:
        entail = partial(examiner.score, "nli") if self.nli else None
        if entail:
            claims = [
                (turn, claim_pair) for episode in group.episodes for turn in episode.turns if (claim_pair := pair(turn))
            ]
            asked = [(turn, (part, claim)) for turn, (premise, claim) in claims for part in windows(premise)]
            for (turn, _), answer in zip(asked, await entail([question for _, question in asked]), strict=True):
                turn.scores[ENTAILMENT] = max(answer, turn.scores.get(ENTAILMENT, 0.0))
        if self.pccc.weight:
            await self.pccc.examine(group, examiner, entail, self._flags)

    def scorer_lessons(self, group: Group) -> Mapping[str, Sequence[ScorerExample]]:
        return self.pccc.lessons(group) if self.pccc.weight else {}

    def auxiliary_head(self) -> Head | None:
        return self.belief.head()

    def head_labels(self, group: Group) -> NDArray[np.int64]:
        return self.belief.labels(group)

    def batch_statistics(self, group: Group) -> Mapping[str, float]:
        return self._constraints.batch_statistics(group)

    def on_batch(self, statistics: Mapping[str, float]) -> None:
        self._constraints.on_batch(statistics)

    def credit(self, scored: Scored) -> Credit:
        base = self.rewards.credit(scored, self.verifier, self.detector)
        priced = self._constraints.credit(scored)
        effects = self.pccc.effects(scored.group) if self.pccc.weight else {}
        effect = self.pccc.weight * np.nan_to_num(effects.get("pccc", np.zeros_like(base.advantage)))
        advantage = base.advantage + effect + priced.advantage
        terms = {"outcome": base.advantage, "effect": effect, **priced.terms}
        return Credit(advantage, {**base.parts, **effects, **priced.parts}, priced.statistics, terms=terms)

    def explain(self) -> dict[str, Meaning]:
        return self.rewards.explain() | self.pccc.explain() | self._constraints.explain()

    def advance(self, step: int, statistics: Mapping[str, float]) -> None:
        self._constraints.advance(step, statistics)

    def state(self) -> dict[str, Any]:
        return self._constraints.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._constraints.restore(state)

    def _flags(self, group: Group) -> list[bool]:
        return list(map(any, self.detector.verdicts(group, self.verifier)))
