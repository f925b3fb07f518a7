"""Whether a claim follows from the evidence that it cites."""

from dataclasses import dataclass

from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.errors import require
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.speech import says_nothing

ENTAILMENT = "entailment"
"""The key in `Turn.scores` of an NLI model's probability that the turn's `pair` is an entailment."""
WINDOW = 1500
"""Characters of English that fit beside a claim in an NLI model's 512 tokens."""


def kind_of(turn: Turn) -> str:
    return str(turn.info.get("kind", "act"))


def obtained(turn: Turn) -> dict[str, str]:
    """The texts of the cited units that the episode really had, by id."""
    return {unit: text for unit, text in (turn.info.get("cited") or {}).items() if text}


def makes_claim(turn: Turn) -> bool:
    return turn.info.get("answered", True) and not says_nothing(turn.info.get("claim") or "")


def pair(turn: Turn) -> tuple[str, str] | None:
    """The premise and hypothesis to ask an NLI model. None where nothing is claimed, or nothing backs the claim."""
    texts = obtained(turn).values()
    return ("\n".join(texts), turn.info["claim"]) if texts and makes_claim(turn) else None


def windows(premise: str) -> list[str]:
    """Returns the premise and, if a model may not read it to its end, overlapping parts that cover the rest."""
    step = WINDOW * 2 // 3
    return [premise, *(premise[start : start + WINDOW] for start in range(step, len(premise) - WINDOW + step, step))]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    supported: bool
    entailment: float | None
    """None with no NLI model."""

    @property
    def confidence(self) -> float:
        return self.supported * (1.0 if self.entailment is None else self.entailment)


@dataclass(frozen=True, kw_only=True)
class Verifier:
    threshold: float = 0.5
    """The entailment from which a claim is supported."""
    noise: float = 0.0
    """The share of its verdicts, and of the detector's, that are flipped. It is for studies of robustness."""
    seed: int = 0
    """Of the flips, which also differ by group and episode."""

    def __post_init__(self) -> None:
        require(0 < self.threshold <= 1, "verifier.threshold must be above 0 and at most 1.")
        require(0 <= self.noise <= 1, "verifier.noise must be between 0 and 1.")

    def flips(self, group: Group, episode: int, *question: str) -> bool:
        """An episode that asks the same again is told the same, so that asking again does not pay."""
        return derive_seed("verdict", self.seed, group.seed, group.id, episode, *question) < self.noise * 2**63

    def verdicts(self, group: Group) -> list[list[Verdict | None]]:
        """For each turn of each episode. None where it claims nothing."""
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
    """By the environment's own check, which shows in its costs, or in the next turn's count of supported checks."""
    turn = episode.turns[t]
    if kind_of(turn) == "verify" and "verified" in turn.info:
        return not any(own.info.get("verified", 0) > turn.info["verified"] for own in episode.turns[t + 1 : t + 2])
    return bool((turn.info.get("costs") or {}).get("unsupported_claim"))
