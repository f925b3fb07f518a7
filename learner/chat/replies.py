"""Converts between an assistant message and the text that the model samples to say it."""

import re
from contextlib import suppress
from functools import cached_property

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Message
from counterturn.learner.chat.template import (
    ACTION,
    ASSISTANT,
    INLINE,
    QUESTION,
    REASONING,
    RESULT,
    STAND_IN,
    TOOLS,
    ChatTemplate,
    with_reasoning,
)
from counterturn.learner.chat.tool_calls import EXAMPLE, NULL_EXAMPLE, Syntax, Tools, calling, syntax_of
from counterturn.learner.control_tokens import THINK, THOUGHT, unescaped
from counterturn.learner.tree.prefix_tree import shared_length

EMPTY_REASONING = re.compile(rf"\A\s*(?:{THINK}\s*)?{THOUGHT}\n*")
PROMPT_END = re.compile(rf"({THINK}\s*)?({THOUGHT}\s*)?\Z")
"""The reasoning block that a generation prompt opens for the model, or also closes where thinking is off."""
REASONING_TAG = re.compile(rf"(?:{THINK}|{THOUGHT})\s*")
AFTER_TOOL = [*QUESTION, calling("", [EXAMPLE], 0), RESULT]


class Replies:
    """The format in which one chat template has the assistant write: header, reasoning, tool calls and end token.

    All of it is found by rendering examples, and `read` undoes `write`.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        after = template.render([*QUESTION, ASSISTANT], [], prompt=False).partition(ACTION)[2]
        ends = sorted((after.index(name), -len(name), name) for name in template.controls.ids if name in after)
        self.end = ends[0][2] if ends else ""
        """The end-of-turn token, if the template writes one."""
        self.closing = after[: ends[0][0] + len(self.end)] if ends else after
        """What the template writes after an action's content, through that token."""
        _, opened, closed = self._prompt(QUESTION)
        self.opened = "" if closed else opened
        """The start of the reasoning, where the template writes it for the policy."""
        self.lead = self.write(ASSISTANT).partition(ACTION)[0]
        """What the model samples before the content of a reply without reasoning."""

    def read(self, text: str, tools: Tools | None, turn: int) -> Message:
        """Returns the message that a sampled text says, given without its end-of-turn token."""
        text = self.opened + text
        if self._channels and (found := self._channels.match(text)):
            text = with_reasoning(found[1], text[found.end() :]) if found[2] else f"{THINK}\n{found[1]}"
        elif THOUGHT not in self.lead:
            text = text.removeprefix(self.lead)
        if tools and self.call_syntax:
            said, calls = self.call_syntax(text, tools)
            if calls:
                return calling(said.rstrip(), calls, turn)
        return {"role": "assistant", "content": text}

    def write(self, message: Message, after_tool: bool = False) -> str:
        """Returns what the model would sample after the generation prompt to say a message, whose content is escaped.

        Where the template's arguments turn thinking off, the model cannot sample reasoning, so it is left out.
        """
        history = AFTER_TOOL if after_tool else QUESTION
        start, opened, closed = self._prompt(history)
        message, inline = self._reasoning_apart(message, thinking=not closed)
        self._require_whole(message, history)
        plain, whole = (self._template.render([*history, reply], [], prompt=False) for reply in (ASSISTANT, message))
        text = whole[shared_length([*start], [*plain.partition(ACTION)[0]]) :]
        text = text.removesuffix(plain.partition(ACTION)[2].removeprefix(self.closing))  # What follows the turn.
        if inline:
            text = EMPTY_REASONING.sub("", text).replace(REASONING, inline)
        if closed:
            return EMPTY_REASONING.sub("", text)
        if not opened:
            return text
        if not text.lstrip().startswith(THINK):
            return text if text.startswith(THOUGHT) else f"\n{THOUGHT}\n\n{text}"
        return text.lstrip().removeprefix(THINK).removeprefix(opened.removeprefix(THINK))

    @cached_property
    def call_examples(self) -> list[str] | None:
        """How the template writes `EXAMPLE` and `NULL_EXAMPLE`, or None if it writes no tool calls."""
        with suppress(InputError):
            texts = (self.write(calling("", [call], 0)) for call in (EXAMPLE, NULL_EXAMPLE))
            return [unescaped(text).rpartition(THOUGHT)[2].removesuffix(self.end) for text in texts]
        return None

    @cached_property
    def call_syntax(self) -> Syntax | None:
        """How to read tool calls. It is None if the template writes none, or writes them in an unknown way."""
        return syntax_of(*self.call_examples) if self.call_examples else None

    def appends(self, has_tools: bool) -> bool:
        """Says whether adding each turn to the text so far gives what the template gives for the whole conversation.

        The reasoning may differ, since keeping it is the point of appending. It raises `InputError` for a template that
        cannot show a conversation with all the roles.
        """
        return self._appends_with_tools if has_tools else self._appends_without_tools

    @cached_property
    def _appends_without_tools(self) -> bool:
        observations = [QUESTION, [RESULT], QUESTION * 2, [RESULT] * 2, [{"role": "system", "content": "?"}], QUESTION]
        return self._tries_appending([(ASSISTANT, observation) for observation in observations], [])

    @cached_property
    def _appends_with_tools(self) -> bool:
        call = calling("", [EXAMPLE], 0) if self.call_syntax else ASSISTANT
        return self._tries_appending([(ASSISTANT, QUESTION), *[(call, [RESULT])] * 2, (ASSISTANT, QUESTION)], TOOLS)

    def _tries_appending(self, turns: list[tuple[Message, list[Message]]], tools: Tools) -> bool:
        """Says whether appending these example turns gives the template's own text after each of them."""
        render = self._template.render
        agrees = True
        prompt = messages = [{"role": "system", "content": "Rules."}, *QUESTION]
        text = render(prompt, tools)
        for action, observation in turns:
            following = render([*prompt, ASSISTANT, *observation], tools).partition(ACTION)[2]
            text += self.write(action, messages[-1]["role"] == "tool") + following.removeprefix(self.closing)
            messages = [*messages, action, *observation]
            agrees &= REASONING_TAG.sub("", text) == REASONING_TAG.sub("", render(messages, tools))
        return agrees

    def _prompt(self, history: list[Message]) -> tuple[str, str, str]:
        """Splits a prompt into the text before its last reasoning block, that block's opening tag and its closing."""
        prompt = self._template.render(history, [])
        found = PROMPT_END.search(prompt)
        assert found  # The pattern matches an empty end too.
        return prompt[: found.start()], found[1] or "", found[2] or ""

    def _reasoning_apart(self, message: Message, thinking: bool) -> tuple[Message, str]:
        """Takes out any reasoning that the template would not write, and leaves `REASONING` in its place."""
        reasoning, content = message.get("reasoning_content"), message["content"]
        bare = {key: value for key, value in message.items() if key != "reasoning_content"}
        found = None if reasoning or THOUGHT not in content else INLINE.match(content)
        unclosed = not (reasoning or found) and content.lstrip().startswith(THINK)
        if unclosed:
            return bare | {"content": REASONING}, content
        if not (reasoning or found):
            return bare, ""
        rest = found[2] if found else content
        if not thinking or (self._template.reasoning_field and not self._thinks):
            return bare | {"content": rest.replace(THOUGHT, self._template.controls.escape(THOUGHT))}, ""
        if self._template.reasoning_field:
            return message, ""
        if not found:
            return bare | {"content": REASONING + rest}, with_reasoning(
                self._template.controls.escape(str(reasoning)), ""
            )
        inline = content[: found.start(2)]
        return bare | {"content": REASONING + rest}, inline if THINK in inline else self.opened + inline

    @cached_property
    def _thinks(self) -> bool:
        """Whether a reply with reasoning begins as the generation prompt does."""
        whole = self._template.render([*QUESTION, ASSISTANT | {"reasoning_content": REASONING}], [], prompt=False)
        return whole.startswith(self._prompt(QUESTION)[0])

    @cached_property
    def _channels(self) -> re.Pattern[str] | None:
        """Matches the reasoning and the header after it, for a template that has other tags than `<think>`."""
        text = self.opened + self.write(ASSISTANT | {"reasoning_content": REASONING})
        before, found, after = text.partition(ACTION)[0].partition(REASONING)
        if not (found and before.strip() and after.strip()) or THOUGHT in after:
            return None
        return re.compile(rf"{re.escape(before)}(.*?)({re.escape(after)}|\Z)", re.DOTALL)

    def _require_whole(self, message: Message, history: list[Message]) -> None:
        """Raises `InputError` if the template would leave out a message's tool calls, or the text beside them."""
        if calls := message.get("tool_calls"):
            names = [f"{STAND_IN}{index}x" for index in range(len(calls))]
            example = calling(ACTION if message["content"].strip() else "", [(name, EXAMPLE[1]) for name in names], 0)
            text = self._template.render([*history, example], [], prompt=False)
            require(
                all(name in text for name in names),
                "The model's chat template leaves out tool calls. Use a model that was made to call tools.",
            )
            require(
                example["content"] in text,
                "The model's chat template leaves out what a message says beside its tool call, so this model cannot "
                "learn to write it. Remove that text, or use another model.",
            )
