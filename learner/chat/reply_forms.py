"""Finds the markup that a chat template puts around a reply's reasoning, text and tool calls.

A form is the text that the model would sample for an example message, with stand-ins for whatever varies.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from counterturn.envs.core.errors import InputError
from counterturn.envs.core.protocol import Message
from counterturn.learner.chat.replies import Replies
from counterturn.learner.chat.template import ACTION, ASSISTANT, REASONING, STAND_IN, ChatTemplate
from counterturn.learner.chat.tool_calls import calling
from counterturn.learner.control_tokens import unescaped

NAME, KEY, VALUE, ARGUMENTS = (f"{STAND_IN}{part}" for part in ("name", "key", "value", "arguments"))
ID = STAND_IN[::-1][:9]
"""The stand-in for a call's id, which has the nine characters that Mistral's templates insist on."""
AS_JSON = re.compile(rf'\{{"{KEY}": ?"{VALUE}"\}}')
CALL = re.compile(rf'"?{NAME}.*{ARGUMENTS}', re.DOTALL)
TAG = re.compile(r"\s*(<[^<>]+>|\[[A-Z_/]+\])")


@dataclass(frozen=True)
class Ending:
    """The markup after one call."""

    last: str
    """It leads to the end of the reply."""
    more: str | None
    """It leads to the next call's name. It is None if the template writes one call at most."""


@dataclass(frozen=True)
class CallForm:
    """How a template writes calls: one of `openings`, then `call` and an ending, as often as the endings allow."""

    openings: list[str]
    spoken_openings: list[str]
    """The openings that have `ACTION`, for what the reply says before its calls."""
    call: str
    """It runs from `NAME` to `ARGUMENTS`."""
    ending: Ending
    argument: str = ""
    """Where each argument has its own tags: one from `KEY` to the tag after `VALUE`. Otherwise they are JSON."""
    separator: str = ""
    """What stands between two such arguments."""
    bare_ending: Ending | None = None
    """What directly follows the name of such a call if it has no arguments."""


class ReplyForms:
    """The forms of one template's replies, after a tool's result or after any other message."""

    def __init__(self, template: ChatTemplate, replies: Replies, after_tool: bool) -> None:
        self._replies = replies
        self._after_tool = after_tool and bool(replies.opening_after_tool)
        self._reasons = any(tag in template.source for tag in template.reasoning_tags) or replies.converts_reasoning
        self._empty_reasoning = re.compile(r"\A\s*{}\s*{}\s*".format(*map(re.escape, template.reasoning_tags)))
        self.texts = self._forms(ASSISTANT)
        """The forms of a reply without calls, whose text is `ACTION`."""
        self.calls = (self._json_calls() or self._tagged_calls()) if replies.call_syntax else None
        """It is None unless the arguments are one JSON object, or untyped text in tags of their own."""

    def _forms(self, message: Message) -> list[str]:
        """Returns how a message is written: as it is, without an empty reasoning block, and with `REASONING`."""
        plain = self._write(message)
        reasoned = self._write(message | {"reasoning_content": REASONING}) if self._reasons else ""
        forms = plain, self._empty_reasoning.sub("", plain), reasoned * (REASONING in reasoned)
        return list(dict.fromkeys(filter(None, forms)))

    def _write(self, message: Message) -> str:
        with suppress(InputError):
            return unescaped(self._replies.write(message, self._after_tool))
        return ""

    def _json_calls(self) -> CallForm | None:
        one, two = (AS_JSON.sub(ARGUMENTS, self._write(_calling(*[{KEY: VALUE}] * count))) for count in (1, 2))
        if not (found := CALL.search(one)):
            return None
        more = _markup(two, found[0], found[0])
        return CallForm(*self._openings(), found[0], Ending(one[found.end() :], more[1] if more else None))

    def _tagged_calls(self) -> CallForm | None:
        def markup(*calls: dict[str, Any], between: tuple[str, ...]) -> tuple[str, ...]:
            return _markup(self._write(_calling(*calls)), *between)

        one = markup({KEY: VALUE}, between=(NAME, KEY, VALUE))
        typed = markup({KEY: VALUE, ACTION: 1234567}, between=(VALUE, ACTION, "1234567"))
        bare = markup({}, between=(NAME,))
        if not (one and typed and bare and (closing := TAG.match(one[3]))) or typed[2] != one[2]:
            return None
        after_value = markup({KEY: VALUE}, {}, between=(VALUE, NAME))
        after_name = markup({}, {}, between=(NAME, NAME))
        if NAME in "".join(one) or not all(part[1].startswith(closing[0]) for part in (typed, after_value) if part):
            return None
        return CallForm(
            *self._openings(),
            call=NAME + one[1] + ARGUMENTS,
            ending=Ending(one[3][closing.end() :], after_value[1][closing.end() :] if after_value else None),
            argument=KEY + one[2] + VALUE + closing[0],
            separator=typed[1][closing.end() :],
            bare_ending=Ending(bare[1], after_name[1] if after_name else None),
        )

    def _openings(self) -> tuple[list[str], list[str]]:
        """Returns the texts that may come before the first call's name: those without speech, and those with it."""
        silent, spoken = (
            [re.split(f'"?{NAME}', form)[0] for form in self._forms(_calling({KEY: VALUE}) | {"content": content})]
            for content in ("", ACTION)
        )
        return silent, [opening for opening in spoken if ACTION in opening]


def _calling(*arguments: dict[str, Any]) -> Message:
    """Returns a message that calls the tool `NAME` with each of these arguments."""
    message = calling("", [(NAME, each) for each in arguments], 0)
    return message | {"tool_calls": [call | {"id": ID} for call in message["tool_calls"]]}


def _markup(text: str, *parts: str) -> tuple[str, ...]:
    """Returns what a text has before, between and after the parts, or nothing if it lacks one."""
    found = re.fullmatch(f"(.*?){'(.*?)'.join(map(re.escape, parts))}(.*)", text, re.DOTALL)
    return found.groups() if found else ()
