"""Judges whether a claim follows from the evidence that it cites."""

from dataclasses import dataclass

from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.errors import require
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.speech import says_nothing

ENTAILMENT = "entailment"
"""The key in `Turn.scores` of an NLI model's probability that the turn's `pair` is an entailment."""
WINDOW = 1500
"""This many characters of English fit beside a claim in an NLI model's 512 tokens."""


def kind_of(turn: Turn) -> str:
    """Returns the kind of action that the environment reported, such as `search` or `final`. The default is `act`."""
    return str(turn.info.get("kind", "act"))


def obtained(turn: Turn) -> dict[str, str]:
    """Returns the texts of the cited units that the episode really obtained, by id."""
    return {unit: text for unit, text in (turn.info.get("cited") or {}).items() if text}


def makes_claim(turn: Turn) -> bool:
    """Returns whether the turn states a claim that can be checked."""
    return turn.info.get("answered", True) and not says_nothing(turn.info.get("claim") or "")


def pair(turn: Turn) -> tuple[str, str] | None:
    """Returns the premise and hypothesis for an NLI model, or None if nothing is claimed or nothing backs the claim."""
    texts = obtained(turn).values()
    return ("\n".join(texts), turn.info["claim"]) if texts and makes_claim(turn) else None


def windows(premise: str) -> list[str]:
    """Returns the premise and, if a model may not read it to its end, overlapping parts that cover the rest."""
    step = WINDOW * 2 // 3
    return [premise, *(premise[start : start + WINDOW] for start in range(step, len(premise) - WINDOW + step, step))]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Holds the verifier's judgement of one claim."""

    supported: bool
    entailment: float | None
    """The NLI model's probability of entailment, or None with no such model."""

    @property
    def confidence(self) -> float:
        """Returns 0 for an unsupported claim, and otherwise its entailment, or 1 with no NLI model."""
        return self.supported * (1.0 if self.entailment is None else self.entailment)


@dataclass(frozen=True, kw_only=True)
class Verifier:
    """Judges each claim by its NLI score, or without one by the environment's check. It can add seeded noise."""

    threshold: float = 0.5
    """From this probability of entailment on, a claim is supported."""
    noise: float = 0.0
    """This share of the verifier's and the detector's verdicts is flipped, for studies of robustness."""
    seed: int = 0
    """Seeds the flips, which also differ by group and episode."""

    def __post_init__(self) -> None:
        require(0 < self.threshold <= 1, "verifier.threshold must be above 0 and at most 1.")
        require(0 <= self.noise <= 1, "verifier.noise must be between 0 and 1.")

    def flips(self, group: Group, episode: int, *question: str) -> bool:
        """Returns whether noise flips this verdict. It is the same for a repeated question, so repeats do not pay."""
        return derive_seed("verdict", self.seed, group.seed, group.id, episode, *question) < self.noise * 2**63

    def verdicts(self, group: Group) -> list[list[Verdict | None]]:
        """Returns a verdict for each turn of each episode, or None for a turn that claims nothing."""
        return [
            [self._verdict(group, e, t) if makes_claim(turn) else None for t, turn in enumerate(episode.turns)]
            for e, episode in enumerate(group.episodes)
        ]

    def _verdict(self, group: Group, e: int, t: int) -> Verdict:
        turn = group.episodes[e].turns[t]
        entailment = turn.scores.get(ENTAILMENT)
        if entailment is None:
            supported = bool(obtained(turn)) and not _refuted(group.episodes[e], t)
        else:
            supported = entailment >= self.threshold
        if self.flips(group, e, turn.info["claim"], *sorted(obtained(turn))):
            return Verdict(supported=not supported, entailment=None if entailment is None else 1 - entailment)
        return Verdict(supported=supported, entailment=entailment)


def _refuted(episode: Episode, t: int) -> bool:
    """Returns whether the environment's check rejected a turn's claim.

    That shows in the turn's costs, or in the next turn's count of supported checks.
    """
    turn = episode.turns[t]
    if kind_of(turn) == "verify" and "verified" in turn.info:
        return not any(later.info.get("verified", 0) > turn.info["verified"] for later in episode.turns[t + 1 : t + 2])
    return bool((turn.info.get("costs") or {}).get("unsupported_claim"))
