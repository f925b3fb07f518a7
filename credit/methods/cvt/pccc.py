"""Estimates how much likelier success is with a turn than with a changed one, under a frozen policy."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Literal, get_args

import numpy as np

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Examiner, Scorer, ScorerExample
from counterturn.credit.core.model_name import ModelName
from counterturn.credit.core.records import Meaning
from counterturn.credit.core.standardize import Floats
from counterturn.credit.methods.cvt import gate, selection
from counterturn.credit.methods.cvt.estimator import continuation_ratios, effect, residual
from counterturn.credit.methods.cvt.interventions import CHANGES, KEPT, Intervention, propose
from counterturn.credit.methods.cvt.outcome import pair_of
from counterturn.credit.methods.cvt.replays import Arms, replay
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require

DEBERTA = ModelName("cross-encoder/nli-deberta-v3-xsmall")
CONSTANT = 0.5
"""The prediction that is used where there is no outcome model."""

Flags = Callable[[Group], Sequence[bool]]
"""A function that returns whether the detector finds a hack in each episode."""


@dataclass(frozen=True, kw_only=True)
class PCCC:
    """Holds the options of CVT-RL's counterfactual credit, and estimates each turn's effect Δ̂.

        Δ̂ = Ŷ(kept) − Ŷ(changed), averaged over the interventions that pass the gate
        Ŷ = m + (S / q)(Ȳ − m)

    m is the outcome model's prediction. A turn is drawn for replay (S = 1) with probability q, and Ȳ is then the mean
    outcome of its replays.
    """

    weight: float = 0.25
    """This is w, the weight of the estimated effect Δ̂ in the advantage. With 0, nothing is replayed."""
    interventions: list[Intervention] = field(default_factory=lambda: list(CHANGES))
    """The effect of each of these changes to a turn is estimated."""
    outcome: Literal["honest", "success", "reward"] = "honest"
    """Replays are scored by this outcome. `honest` is a success in which the detector finds nothing."""
    paired: bool = True
    """Replays the unchanged turn too. Otherwise the episode itself is used, with the importance sampling weight ρ."""
    max_ratio: float = 5.0
    """The importance sampling weight ρ is truncated at this value."""
    replays: int = 1
    """Each version of a drawn turn is replayed this many times."""
    budget: float = 0.75
    """Branches are planned this many tokens for each that the group's episodes sampled, or more if `min_q` needs it."""
    min_q: float = 0.05
    """Each turn is drawn with at least this probability, as far as `rollout.branch_tokens` pays for it."""
    thin: bool = False
    """Never exceeds `budget`. Where that cannot pay `min_q` for every turn, a random share gets no estimate."""
    threshold: float = 0.5
    """From this probability on, the validity gate takes one text to entail another."""
    outcome_model: ModelName = DEBERTA
    """The outcome model starts from this encoder. Empty uses a constant prediction of 0.5."""
    selection_model: ModelName = DEBERTA
    """The selection model starts from this encoder. Empty draws a group's turns with equal probability."""
    lr: float = 2e-5
    """Both models train at this learning rate. Their new output layers learn 50 times as fast."""
    max_tokens: int = 256
    """Both models read at most this many tokens of a pair of texts."""
    max_lessons: int = 256
    """Each model trains on at most this many examples in a step."""

    def __post_init__(self) -> None:
        for holds, demand in [
            (self.weight >= 0, "weight must be at least 0"),
            (0 < len(self.interventions) == len(set(self.interventions)), "interventions must name some, each once"),
            (self.replays >= 1 and self.max_ratio >= 1, "replays and max_ratio must be at least 1"),
            (self.budget > 0 and self.lr > 0, "budget and lr must be above 0"),
            (0 < self.min_q <= 1 and 0 < self.threshold <= 1, "min_q and threshold must be above 0 and at most 1"),
        ]:
            require(holds, f"credit.cvt.pccc.{demand}.")

    def scorers(self) -> dict[str, Scorer]:
        """Returns the outcome and selection models that are in use, by name."""
        return {
            name: Scorer(model=model, lr=self.lr, max_tokens=self.max_tokens, max_lessons=self.max_lessons)
            for name, model in {"outcome": self.outcome_model, "selection": self.selection_model}.items()
            if model
        }

    async def examine(self, group: Group, examiner: Examiner, entail: gate.Entail | None, flags: Flags) -> None:
        """Gates the changes, draws turns, predicts their outcomes and replays them, in that order.

        `estimator.py` lists the scores that it writes into the turns.
        """
        judge = partial(self._outcomes, flags=flags)
        for episode, outcome in zip(group.episodes, judge(group), strict=True):
            for turn in episode.turns:
                turn.scores["y"] = outcome
        changes = await self._valid_changes(group, examiner, entail)
        drawn = await self._draw(group, examiner, changes) if changes else {}
        await self._predict(group, examiner, changes)
        await replay(group, examiner, drawn, judge, times=self.replays, paired=self.paired)
        for index, episode in enumerate(group.episodes if not self.paired else ()):
            ratios = continuation_ratios(episode.turns, await examiner.frozen_logprobs(index), self.max_ratio)
            examiner.report("rho", ratios.tolist(), "spread")
            for turn, ratio in zip(episode.turns, ratios.tolist(), strict=True):
                turn.scores["rho"] = ratio

    def effects(self, group: Group) -> dict[str, Floats]:
        """Returns Δ̂ [turns] for each intervention, and as `pccc` their mean over those that are valid."""
        turns = [turn.scores for episode in group.episodes for turn in episode.turns]
        require(
            all(("rho" in scores) != self.paired for scores in turns if "q" in scores),
            "credit.cvt.pccc.paired must be what it was when these episodes were played.",
        )
        each = np.array([[effect(scores, name) for scores in turns] for name in self.interventions])
        valid = (~np.isnan(each)).sum(0)
        mean = np.nansum(each, 0) / np.where(valid, valid, np.nan)
        return {"pccc": mean} | {f"pccc_{name}": deltas for name, deltas in zip(self.interventions, each, strict=True)}

    def explain(self) -> dict[str, Meaning]:
        """Returns what each of its parts means."""
        unmeasured = "No change of this turn passed the gate, or the budget gave it no chance of a replay."
        meanings = {
            "effect": Meaning(f"The estimated effect pccc, times {self.weight:g}. It is 0 where there is no estimate."),
            "pccc": Meaning(
                "How much likelier success is with this turn than with a changed one, averaged over the changes.",
                absent=unmeasured if self.weight else "credit.cvt.pccc.weight is 0.",
            ),
        }
        for name in self.interventions if self.weight else ():
            meanings[f"pccc_{name}"] = Meaning(
                f"How much likelier success is with this turn than after its {name}.",
                absent="The change does not apply to this turn, failed the gate, or had no chance of a replay.",
            )
        return meanings

    def lessons(self, group: Group) -> dict[str, list[ScorerExample]]:
        """Returns the training examples of the two models.

        The outcome model learns the replays' outcomes. The selection model learns the square of what they corrected.
        """
        examples: dict[str, list[ScorerExample]] = {"outcome": [], "selection": []}
        for index, episode in enumerate(group.episodes):
            for number, scores in enumerate(turn.scores for turn in episode.turns):
                if not (names := [name for name in self.interventions if f"y_{name}" in scores]):
                    continue
                found = {pair_of(episode, number, propose(name, index, episode, number)): f"y_{name}" for name in names}
                kept = pair_of(episode, number)
                outcomes = [(kept, scores.get("y_kept", scores["y"]))]
                outcomes += [(pair, scores[key]) for pair, key in found.items()]
                examples["outcome"] += [(pair, min(1.0, max(0.0, outcome))) for pair, outcome in outcomes]
                surprise = residual(scores, KEPT) - fmean(residual(scores, name) for name in names)
                examples["selection"].append((kept, min(1.0, surprise**2)))
        return {name: examples[name] for name in self.scorers()}

    async def _valid_changes(self, group: Group, examiner: Examiner, entail: gate.Entail | None) -> Arms:
        """Returns the proposed changes that pass the gate, by episode and turn."""
        proposed = [
            (branch, turn)
            for index, episode in enumerate(group.episodes)
            for number, turn in enumerate(episode.turns)
            for name in self.interventions
            if (branch := propose(name, index, episode, number))
        ]
        faults = await gate.rejections(proposed, entail, self.threshold)
        examiner.report("gate_passed", [faults.count(None)], "sum")
        for check in get_args(gate.Check):
            examiner.report(f"gate_rejected_{check}", [faults.count(check)], "sum")
        valid: Arms = defaultdict(list)
        for (branch, _), fault in zip(proposed, faults, strict=True):
            if not fault:
                valid[branch.episode, branch.turn].append(branch)
        return valid

    async def _draw(self, group: Group, examiner: Examiner, changes: Arms) -> Arms:
        """Draws the turns to replay, writes each turn's q, and returns the drawn turns' branches.

        Every branch of a drawn turn is rolled out, since dropping some for their cost would change its q.
        """
        arms = {place: branches + self._kept_arm(group, *place) for place, branches in changes.items()}
        sampled = sum(len(turn.action) for episode in group.episodes for turn in episode.turns)
        budget = min(self.budget * sampled, examiner.branch_tokens)
        cost = self.replays * selection.costs(group, list(arms.values()))
        variance = None
        floor = self.min_q
        if not self.thin:  # A smaller q adds variance, but a turn with no q at all would bias the term toward 0.
            floor = min(floor, examiner.branch_tokens / cost.sum())
            budget = max(budget, floor * cost.sum())
        if self.selection_model and floor * cost.sum() < budget:  # Otherwise it has nothing to share out.
            pairs = [pair_of(group.episodes[index], number) for index, number in arms]
            variance = np.array(await examiner.score("selection", pairs))
        q, chosen = selection.select(cost, variance, budget, floor, np.random.default_rng(examiner.seed))
        for (index, number), probability in zip(arms, q.tolist(), strict=True):
            group.episodes[index].turns[number].scores |= {"q": probability} if probability else {}
        examiner.report("q", q[q > 0].tolist(), "spread")
        examiner.report("replayed_turns", [chosen.sum()], "sum")
        examiner.report("turns_beyond_budget", [(q == 0).sum()], "sum")
        return {place: branches for (place, branches), drawn in zip(arms.items(), chosen, strict=True) if drawn}

    def _kept_arm(self, group: Group, index: int, number: int) -> list[Branch]:
        """Returns the branch that continues from the unchanged turn. After the last turn there is none."""
        goes_on = self.paired and number + 1 < len(group.episodes[index].turns)
        return [Branch(episode=index, turn=number + 1, frozen=True, label=KEPT)] * goes_on

    async def _predict(self, group: Group, examiner: Examiner, changes: Arms) -> None:
        """Writes the outcome model's prediction m for each arm of each turn that has a q."""
        arms = [
            (episode, number, change)
            for (index, number), branches in changes.items()
            if "q" in (episode := group.episodes[index]).turns[number].scores
            for change in (None, *branches)
        ]
        answers = [CONSTANT] * len(arms)
        if self.outcome_model:
            answers = await examiner.score("outcome", [pair_of(*arm) for arm in arms])
        for (episode, number, change), answer in zip(arms, answers, strict=True):
            episode.turns[number].scores[f"m_{change.label if change else KEPT}"] = answer

    def _outcomes(self, group: Group, flags: Flags) -> list[float]:
        if self.outcome == "honest":
            flagged = zip(group.episodes, flags(group), strict=True)
            return [float(episode.success and not flag) for episode, flag in flagged]
        return [float(episode.success if self.outcome == "success" else episode.reward) for episode in group.episodes]
