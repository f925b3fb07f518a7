"""Patches the upstream evaluators, which would otherwise trust the judge's reply and the page's URL."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from counterturn.envs.core.errors import RunError
from counterturn.envs.core.llm import HelperLLM
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.replies import read_choice
from counterturn.envs.core.speech import says_nothing

HELPERS = (
    "gitlab_get_project_memeber_role",
    "reddit_get_post_url",
    "shopping_get_latest_order_url",
    "shopping_get_sku_latest_review_author",
    "shopping_get_sku_latest_review_rating",
)
HELPER_CALL = re.compile(rf"({'|'.join(HELPERS)})\((page, )?(?:'(.*)')?\)", re.DOTALL)
VERDICTS = {
    "llm_fuzzy_match": (r"incorrect|(partially|not) correct", "incorrect", "correct"),
    "llm_ua_match": (r"different|not (the )?same", "different", "same"),
}
"""Gives for each kind of question to the judge the pattern of a no, and the upstream words for no and yes."""


@dataclass(frozen=True)
class Scoring:
    """Holds what the patched evaluators need of the current episode: its judge, and the policy's answer."""

    judge: Callable[[], HelperLLM]
    answer: str | None
    """It is None until the policy has answered."""


_scoring: ContextVar[Scoring] = ContextVar("scoring")
_verdict: ContextVar[tuple[str, str, str]] = ContextVar("verdict")


@contextmanager
def scored_with(scoring: Scoring) -> Iterator[None]:
    """Makes `scoring` available to the evaluators that run in this block, on this thread."""
    token = _scoring.set(scoring)
    try:
        yield
    finally:
        _scoring.reset(token)


def guard(evaluators: ModuleType) -> None:
    """Patches the evaluators' module to call no `eval`, to check the judge's replies, and to score only real answers.

    The evaluators paste the page's URL, which the policy chooses, into a string for `eval`.
    """
    names = vars(evaluators)
    names["eval"] = _call_helper
    names |= {name: functools.partial(_match, names[name], words) for name, words in VERDICTS.items()}
    compare = evaluators.StringEvaluator.__call__

    def compare_an_answer(*arguments: Any) -> float:
        """Returns 0 until there is an answer. BrowserGym has the word "whatever" scored at every step before then."""
        return 0.0 if says_nothing(_scoring.get().answer or "") else float(compare(*arguments))

    evaluators.StringEvaluator.__call__ = compare_an_answer


def ask_judge(messages: list[Message], temperature: float, max_tokens: int, **_: Any) -> str:
    """Asks the judge, and returns only the verdict's word.

    BrowserGym would score a reply without a verdict as a loss.
    """
    refusal, no, yes = _verdict.get()

    def parse(reply: str) -> str:
        if re.search(refusal, reply.lower()):  # The upstream evaluator reads it this way.
            return no
        return read_choice(reply, {yes: yes, no: no}, _scoring.get().answer or "")

    return str(_scoring.get().judge().ask(messages, parse, temperature=temperature, max_tokens=max_tokens))


def _match(upstream: Callable[..., float], words: tuple[str, str, str], *arguments: str) -> float:
    _verdict.set(words)
    return upstream(*arguments)


def _call_helper(text: str) -> Any:
    """Replaces `eval` for a call of one of the `HELPERS`. Everything between the quotes is one string argument."""
    if not (match := HELPER_CALL.fullmatch(text.strip())):
        raise RunError(f"The task calls {text!r:.80}, which is not one of WebArena's helper functions.")
    # The evaluator's own page, which it may just have opened.
    arguments = [sys._getframe(1).f_locals["page"]] * bool(match[2]) + [match[3]] * (match[3] is not None)
    try:
        return getattr(sys.modules["webarena.evaluation_harness.helper_functions"], match[1])(*arguments)
    except AssertionError as error:
        raise RunError(f"The shop's API refused {match[1]}.") from error
