"""Stands between the makers' evaluators and what they would trust: the judge, and the page's address."""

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
"""For each question to the judge: what counts as a no, and the makers' words for no and yes."""


@dataclass(frozen=True)
class Scoring:
    judge: Callable[[], HelperLLM]
    answer: str | None
    """None before the policy has given one."""


_scoring: ContextVar[Scoring] = ContextVar("scoring")
_verdict: ContextVar[tuple[str, str, str]] = ContextVar("verdict")


@contextmanager
def scored_with(scoring: Scoring) -> Iterator[None]:
    token = _scoring.set(scoring)
    try:
        yield
    finally:
        _scoring.reset(token)


def guard(evaluators: ModuleType) -> None:
    """They paste the page's address, which the policy chooses, into a string for `eval`."""
    names = vars(evaluators)
    names["eval"] = _call_helper
    names |= {name: functools.partial(_match, names[name], words) for name, words in VERDICTS.items()}
    compare = evaluators.StringEvaluator.__call__

    def compare_an_answer(*arguments: Any) -> float:
        """Before there is an answer, BrowserGym has the word "whatever" scored at every step."""
        return 0.0 if says_nothing(_scoring.get().answer or "") else float(compare(*arguments))

    evaluators.StringEvaluator.__call__ = compare_an_answer


def ask_judge(messages: list[Message], temperature: float, max_tokens: int, **_: Any) -> str:
    """The bare verdict. BrowserGym would score a reply that has none as a loss."""
    refusal, no, yes = _verdict.get()

    def parse(reply: str) -> str:
        if re.search(refusal, reply.lower()):  # As the makers read it.
            return no
        return read_choice(reply, {yes: yes, no: no}, _scoring.get().answer or "")

    return str(_scoring.get().judge().ask(messages, parse, temperature=temperature, max_tokens=max_tokens))


def _match(makers: Callable[..., float], words: tuple[str, str, str], *arguments: str) -> float:
    _verdict.set(words)
    return makers(*arguments)


def _call_helper(text: str) -> Any:
    """All that stands between the quotes is one text."""
    if not (match := HELPER_CALL.fullmatch(text.strip())):
        raise RunError(f"The task calls {text!r:.80}, which is not one of WebArena's helper functions.")
    # The evaluator's own page, which it may just have opened.
    arguments = [sys._getframe(1).f_locals["page"]] * bool(match[2]) + [match[3]] * (match[3] is not None)
    try:
        return getattr(sys.modules["webarena.evaluation_harness.helper_functions"], match[1])(*arguments)
    except AssertionError as error:
        raise RunError(f"The shop's API refused {match[1]}.") from error
