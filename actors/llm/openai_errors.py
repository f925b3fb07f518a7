"""Reads why a server refused a request, and rewrites the request where the server only objects to its form."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from counterturn.actors.llm.protocol import LLMError, Overflow, RateLimit, Unusable
from counterturn.envs.core.llm import Body

PASSING = (408, 409, 425)
"""The statuses below 500, other than a rate limit's, after which another try may succeed."""
OVERFLOW = re.compile(
    r"context[ _](length|window|size)|(prompt|input) is too long|maximum (model|prompt) length"
    r"|input token count.{0,40}exceeds|`inputs` tokens \+",
    re.IGNORECASE,
)
"""The protocol has no status for a prompt that is too long, so it is known by the servers' words."""
FILTERED = re.compile(r"content_filter|content_policy_violation|invalid_prompt|data_inspection_failed")
SPENT = re.compile(r"insufficient[_ ](quota|balance)|billing_hard_limit|exceeded_current_quota|request too large", re.I)
"""A 429 that no wait will end. Gemini says "exceeded your current quota" of a limit per minute too, so that is none."""
DAILY = re.compile(r"per[-_ ]?day", re.IGNORECASE)
BUSY = re.compile(r"overloaded|loading", re.IGNORECASE)
DELAY = re.compile(r'(?:"retryDelay": ?"|(?:try again|retry) (?:in|after) )(\d+(?:\.\d+)?) ?s', re.IGNORECASE)

UNSUPPORTED = re.compile(
    r"unsupported|not (be )?(support|permitted|allowed|enabled)|unrecognized|unknown|unexpected|deprecated|cannot both"
    r"|extra_forbidden|only (be set to )?1\b",
    re.IGNORECASE,
)
OPTIONAL = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "stop")
"""The fields that reasoning models refuse, and without which a request still asks the same question."""
LIMIT, OLD_LIMIT, SYSTEM = "max_completion_tokens", "max_tokens", "system"


def refusal(status: int, headers: Mapping[str, str], text: str) -> LLMError:
    """Returns the error for a response that is no completion. Its class says whether and how to try again."""
    after = _retry_after(headers) or max(map(float, DELAY.findall(text)), default=0)
    asked = f" (Retry-After {after:.0f} s)" if after else ""
    cause = f"HTTP {status}{asked}: {' '.join(text.split())[:300]}"
    if status == 429 and (SPENT.search(text) or (DAILY.search(text) and not _retry_after(headers))):
        return LLMError(cause, final=True)
    if status in (429, 529) or (status == 503 and (after or BUSY.search(text))):
        return RateLimit(cause, after=after)
    if status in (400, 413, 422) and OVERFLOW.search(text):
        return Overflow(cause, final=True)
    if status == 400 and FILTERED.search(text):
        return Unusable(cause, final=True)
    return LLMError(cause, final=status < 500 and status not in PASSING, after=after)


def refused_part(text: str, request: Body) -> str | None:
    """Returns the field of the request, or `SYSTEM` for its system message, that an error calls unsupported."""
    if not UNSUPPORTED.search(text) or OVERFLOW.search(text):
        return None
    parts = [key for key in (*OPTIONAL, LIMIT) if key in request]
    if any(message.get("role") == SYSTEM for message in request["messages"]):
        parts.append(SYSTEM)
    # An error may go on to repeat the whole request, so the first name counts.
    named = re.search(rf"\b({'|'.join(parts)})\b", text, re.IGNORECASE) if parts else None
    return named[1].lower() if named else None


def adapted(request: Body, refused: set[str]) -> Body:
    """Returns the request without the refused fields. The token limit takes its older name, and is never dropped."""
    result = {key: value for key, value in request.items() if key not in refused}
    if LIMIT in refused and LIMIT in request:
        result[OLD_LIMIT] = request[LIMIT]
    if SYSTEM in refused:
        result["messages"] = _without_system_role(request["messages"])
    return result


def _without_system_role(messages: list[Body]) -> list[Body]:
    """Gives the system's text to the user, joined with the user's next message so that the roles still alternate."""
    result: list[Body] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        texts = [before.get("content"), message.get("content")]
        if before.get("role") == SYSTEM and message["role"] in ("user", SYSTEM) and all(type(t) is str for t in texts):
            result[-1]["content"] += f"\n\n{message['content']}"
        else:
            result.append(message | {"role": "user"} if message["role"] == SYSTEM else message)
    return result


def _retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds that the headers ask to wait, or 0.

    The standard header holds seconds or a date. OpenAI's own client first reads one with milliseconds.
    """
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["Retry-After-Ms"]) / 1000)
    with suppress(ValueError):
        return max(0.0, float(headers.get("Retry-After", 0)))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time())
    return 0
