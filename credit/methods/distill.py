"""Implements on-policy distillation, from a second model or from the policy itself with a hint."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from counterturn.credit.core.model_name import ModelName
from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Meaning, Probe, Scored
from counterturn.credit.core.standardize import Floats, is_tied
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.errors import require
from counterturn.envs.core.speech import spoken

NO_TEACHER = ModelName("")
LEADS = {"sibling": "Another attempt at this task went well. Its actions were:", "answer": "The right answer is:"}


@dataclass(kw_only=True)
class Distill(Method):
    """Gives each sampled token how much likelier a teacher finds it than the policy does.

        A[token] = weight × (log teacher(token) − log π(token))

    The teacher is a second model, or else the policy itself with a hint before each action.
    """

    teacher: ModelName = NO_TEACHER
    """This model is the teacher. It needs the policy's tokenizer. Empty makes the policy with a hint the teacher."""
    hint: Literal["sibling", "answer"] | None = None
    """Without a teacher, the hint is the group's best other episode (the default), or the gold answer."""
    weight: float | None = None
    """This weighs the difference. The default is 1 where it is the whole advantage, and otherwise 0.1."""
    alone: bool | None = None
    """Makes the difference the whole advantage, with no outcome. By default it is so only with a teacher."""
    lead: str | None = None
    """This text introduces the hint. The default is a sentence in English."""
    max_hint: int = 2000
    """A longer hint keeps only its last so many characters."""

    def __post_init__(self) -> None:
        require(not (self.teacher and self.hint), "Set credit.distill.teacher or credit.distill.hint, and not both.")
        self._hint = None if self.teacher else self.hint or "sibling"
        self._weight = (1.0 if self.gives_base else 0.1) if self.weight is None else self.weight
        require(self._weight >= 0, "credit.distill.weight must not be negative.")
        require(self.max_hint >= 1, "credit.distill.max_hint must be at least 1.")

    @property
    def gives_base(self) -> bool:  # type: ignore[override]
        """Returns whether the difference replaces the outcome's advantage."""
        return bool(self.teacher) if self.alone is None else self.alone

    def requires(self) -> Collection[Requirement]:
        return ["gold_answer"] if self._hint == "answer" else []

    def teacher_model(self) -> str | None:
        return self.teacher or None

    def probes(self, group: Group) -> list[Probe]:
        if not self._hint:
            return []
        lead = LEADS[self._hint] if self.lead is None else self.lead
        return [
            Probe(episode=e, turn=t - 1, hint=f"{lead}\n{hint[-self.max_hint :]}".strip())
            for e, episode in enumerate(group.episodes)
            if (hint := episode.gold_answer if self._hint == "answer" else _sibling_actions(group, episode))
            for t in range(len(episode.turns))
        ]

    def credit(self, scored: Scored) -> Credit:
        taught: dict[int, Floats] = dict(enumerate(scored.teacher))
        taught |= {scored.index(probe.episode, probe.turn + 1): logprobs for probe, logprobs in scored.answers}
        gaps = [
            taught[index] - scored.actions[index] if index in taught else np.zeros(len(turn.action))
            for index, turn in enumerate(scored.turns)
        ]
        turns = range(len(gaps))
        return Credit(
            np.zeros(len(gaps)),
            parts={"teacher_gap": np.array([gaps[index].mean() if index in taught else np.nan for index in turns])},
            details={"teacher_logprobs": [taught[i].round(2).tolist() if i in taught else None for i in turns]},
            token_advantage=self._weight * np.concatenate(gaps),
        )

    def explain(self) -> Mapping[str, Meaning]:
        return {
            "teacher_gap": Meaning(
                "How much likelier the teacher found this action than the policy did, in nats for each of its tokens.",
                "There was no hint for this episode: no gold answer, or no other episode that went well.",
            )
        }


def _sibling_actions(group: Group, episode: Episode) -> str:
    """Returns the actions of the best other episode, if it succeeded or earned more than this one, and else ""."""
    others = [other for other in group.episodes if other is not episode]
    best = max(others, key=lambda other: (other.success, other.reward, -len(other.turns)), default=None)
    if best and (best.success or (best.reward > episode.reward and not is_tied([best.reward, episode.reward]))):
        return "\n".join(map(_action_text, best.turns)).strip()
    return ""


def _action_text(turn: Turn) -> str:
    """Returns an action on its own line or lines, without its reasoning."""
    calls = [
        json.dumps(call.get("function", call), ensure_ascii=False) for call in turn.message.get("tool_calls") or ()
    ]
    return " ".join([spoken(turn.message.get("content") or "").strip(), *calls]).strip()
