"""Converts between an assistant message and the text that the model samples to say it."""

import re
from contextlib import suppress
from functools import cached_property

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Message
from counterturn.learner.chat.call_syntax import quote_of, syntax_of
from counterturn.learner.chat.channels import channels_of
from counterturn.learner.chat.template import (
    ACTION,
    ASSISTANT,
    INLINE,
    QUESTION,
    REASONING,
    RESULT,
    STAND_IN,
    TOOLS,
    UNNAMED_RESULT,
    ChatTemplate,
    tools_for,
    with_reasoning,
)
from counterturn.learner.chat.tool_calls import EXAMPLE, Call, Syntax, Tools, calling
from counterturn.learner.control_tokens import THINK, THOUGHT, unescaped
from counterturn.learner.tree.prefix_tree import shared_length

EMPTY_REASONING = re.compile(rf"\A\s*(?:{THINK}\s*)?{THOUGHT}\n*")
PROMPT_END = re.compile(rf"({THINK}\s*)?({THOUGHT}\s*)?\Z")
"""The reasoning block that a generation prompt opens for the model, or also closes where thinking is off."""
REASONING_TAG = re.compile(rf"(?:{THINK}|{THOUGHT})\s*")
CALL = calling("", [EXAMPLE], 0)
AFTER_TOOL = [*QUESTION, CALL, RESULT]


class Replies:
    """The format in which one chat template has the assistant write: header, reasoning, tool calls and end token.

    All of it is found by rendering examples, and `read` undoes `write`. Inside this class, the template's own reasoning
    tags are spelled `<think>` and `</think>`.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._channels = channels_of(template.source)
        self.dividers = self._channels.tokens if self._channels else ()
        """The control tokens that divide a reply into channels. None of them ends it, or belongs in its content."""
        after = template.render([*QUESTION, ASSISTANT], [], prompt=False).partition(ACTION)[2]
        self.end = next((name for name in self._tokens_in(after) if name not in self.dividers), "")
        """The end-of-turn token, if the template writes one."""
        self.closing = "".join(after.partition(self.end)[:2]) if self.end else after
        """What the template writes after an action's content, through that token."""
        self.opened = self._opened(QUESTION)
        """The start of the reasoning, where the template writes it for the policy."""
        self._lead = self._write(ASSISTANT).partition(ACTION)[0]
        self.lead = self._with_template_tags(self._lead)
        """What the model samples before the content of a reply without reasoning."""

    def read(self, text: str, tools: Tools | None, turn: int, opened: bool) -> Message:
        """Returns the message that a sampled text says, given without its end-of-turn token.

        `opened` says that the context ended inside the reasoning.
        """
        text = self._inline(text, opened)
        if tools and self.call_syntax:
            said, calls = self.call_syntax(text, tools)
            if calls:
                message = calling(unescaped(said).rstrip(), calls, turn)
                for call in message["tool_calls"]:
                    call["function"] = {key: unescaped(value) for key, value in call["function"].items()}
                return message
        return {"role": "assistant", "content": unescaped(text)}

    def write(self, message: Message, after_tool: bool = False) -> str:
        """Returns what the model would sample after the generation prompt to say a message, whose content is escaped.

        Where the template's arguments turn thinking off, the model cannot sample reasoning, so it is left out.
        """
        text = self._with_template_tags(self._write(message, after_tool))
        return text + self.next_roles.get("tool" if message.get("tool_calls") else "user", "")

    @cached_property
    def ends(self) -> list[str]:
        """The tokens that end a reply. gpt-oss and Gemma 4 have one more for a reply that calls a tool."""
        ends = [self.end, *self.next_roles.values()]
        with suppress(InputError):
            text = self._write(CALL).rstrip()
            if self.end and self.end not in text:
                ends += [name for name in self._tokens_in(text)[-1:] if text.endswith(name)]
        return list(filter(None, ends))

    @cached_property
    def next_roles(self) -> dict[str, str]:
        """The tokens that begin a user's and a tool's message, if they are all that ends a reply, as for GLM."""
        tokens = {}
        for message in () if self.end else (QUESTION[0], RESULT):
            with suppress(InputError):
                after = self._render([*QUESTION, ASSISTANT, message], []).partition(ACTION)[2]
                if (names := self._tokens_in(after)) and after.startswith(names[0]):
                    tokens[message["role"]] = names[0]
        return tokens

    @cached_property
    def opening_after_tool(self) -> str:
        """The end of a context that opens the reasoning after a tool's result only, as Gemma 4's does, or nothing."""
        with suppress(InputError):
            return "" if self.opened else self._with_template_tags(self._opened(AFTER_TOOL))
        return ""

    @cached_property
    def delimiters(self) -> set[str]:
        """The control tokens that give a reply its structure only where they were sampled as tokens."""
        return {*self.dividers, quote_of(self._calls_text([EXAMPLE], 0))} & self._template.controls.ids.keys()

    @cached_property
    def converts_reasoning(self) -> bool:
        """Whether `read` writes `<think>` tags for reasoning that the model marks in another way."""
        return bool(self._channels or self._other_tags)

    @cached_property
    def writes_calls(self) -> bool:
        """Whether the template writes an assistant's tool calls at all."""
        return bool(self._calls_text([EXAMPLE], 0))

    @cached_property
    def call_syntax(self) -> Syntax | None:
        """How to read tool calls. It is None if the template writes none, or writes them in an unknown way."""
        return syntax_of(self._calls_text, self._template.tokenizer)

    def _calls_text(self, calls: list[Call], turn: int) -> str:
        """Returns calls as `read` meets them when the model writes them as the template does, or else nothing."""
        with suppress(InputError):
            text = unescaped(self._with_template_tags(self._write(calling("", calls, turn))))
            for end in self.ends:
                text = text.rstrip().removesuffix(end)
            return self._inline(text, bool(self.opened)).rpartition(THOUGHT)[2]
        return ""

    def _inline(self, text: str, opened: bool) -> str:
        """Rewrites a sampled text without its headers, and with any reasoning in `<think>` tags."""
        if self._channels:
            return self._channels.inline(text)
        if opened:
            text = (self._with_template_tags(self.opened) or self.opening_after_tool) + text
        if self._other_tags and (found := self._other_tags.match(text)):
            return with_reasoning(found[1], text[found.end() :]) if found[2] else f"{THINK}\n{found[1]}"
        return text if THOUGHT in self._lead else text.removeprefix(self._lead)

    def _write(self, message: Message, after_tool: bool = False) -> str:
        history = AFTER_TOOL if after_tool else QUESTION
        tools = tools_for(message)
        start, opened, closed = self._prompt(history, tools)
        message, inline = self._reasoning_apart(message, thinking=not closed)
        self._require_whole(message, history)
        plain, whole = (self._render([*history, reply], tools, prompt=False) for reply in (ASSISTANT, message))
        text = whole[shared_length([*start], [*plain.partition(ACTION)[0]]) :]
        text = text.removesuffix(plain.partition(ACTION)[2].removeprefix(self.closing))  # What follows the turn.
        if inline:
            text = EMPTY_REASONING.sub("", text)
            if self._template.reasoning_tags[1] != THOUGHT:
                inline = inline.rstrip("\n")
            # A template may write a message's calls before its content.
            text = (
                inline + text.replace(REASONING, "") if message.get("tool_calls") else text.replace(REASONING, inline)
            )
        if closed:
            return EMPTY_REASONING.sub("", text)
        if not opened:
            return text
        if not text.lstrip().startswith(THINK):
            return text if text.startswith(THOUGHT) else f"\n{THOUGHT}\n\n{text}"
        return text.lstrip().removeprefix(THINK).removeprefix(opened.removeprefix(THINK))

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
        call = CALL if self.call_syntax else ASSISTANT
        if self.call_syntax and self._write(call) != self._write(calling("", [EXAMPLE], 1)):
            return False  # The model would sample an id of its own, and then see a result with ours.
        turns = [(ASSISTANT, QUESTION), (call, [RESULT]), (call, [UNNAMED_RESULT]), (ASSISTANT, QUESTION)]
        return self._tries_appending(turns, TOOLS)

    def _tries_appending(self, turns: list[tuple[Message, list[Message]]], tools: Tools) -> bool:
        """Says whether appending these example turns gives the template's own text after each of them."""
        render = self._render
        agrees = True
        prompt = messages = [{"role": "system", "content": "Rules."}, *QUESTION]
        text = render(prompt, tools)
        for action, observation in turns:
            following = render([*prompt, ASSISTANT, *observation], tools).partition(ACTION)[2]
            text += self._write(action, messages[-1]["role"] == "tool") + following.removeprefix(self.closing)
            messages = [*messages, action, *observation]
            agrees &= REASONING_TAG.sub("", text) == REASONING_TAG.sub("", render(messages, tools))
        return agrees

    def _render(self, messages: list[Message], tools: Tools, prompt: bool = True) -> str:
        opening, closing = self._template.reasoning_tags
        return self._template.render(messages, tools, prompt).replace(opening, THINK).replace(closing, THOUGHT)

    def _with_template_tags(self, text: str) -> str:
        opening, closing = self._template.reasoning_tags
        return text.replace(THINK, opening).replace(THOUGHT, closing)

    def _tokens_in(self, text: str) -> list[str]:
        """Returns the control tokens that a text spells, in their order."""
        names = self._template.controls.spelled_in(text) & self._template.controls.ids.keys()
        return sorted(names, key=text.index)

    def _opened(self, history: list[Message]) -> str:
        _, opened, closed = self._prompt(history, [])
        return "" if closed else opened

    def _prompt(self, history: list[Message], tools: Tools) -> tuple[str, str, str]:
        """Splits a prompt into the text before its last reasoning block, that block's opening tag and its closing."""
        prompt = self._render(history, tools)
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
        whole = self._render([*QUESTION, ASSISTANT | {"reasoning_content": REASONING}], [], prompt=False)
        return whole.startswith(self._prompt(QUESTION, [])[0])

    @cached_property
    def _other_tags(self) -> re.Pattern[str] | None:
        """Matches the reasoning and the header after it, for a template that has other tags than `<think>`."""
        opening, closing = self._template.reasoning_tags
        if closing != THOUGHT:
            return re.compile(rf"\s*{re.escape(opening)}\n?(.*?)({re.escape(closing)}|\Z)", re.DOTALL)
        text = self.opened + self._write(ASSISTANT | {"reasoning_content": REASONING})
        before, found, after = text.partition(ACTION)[0].partition(REASONING)
        if not (found and before.strip() and after.strip()) or THOUGHT in after:
            return None
        return re.compile(rf"{re.escape(before)}(.*?)({re.escape(after)}|\Z)", re.DOTALL)

    def _require_whole(self, message: Message, history: list[Message]) -> None:
        """Raises `InputError` if the template would leave out a message's tool calls, or the text beside them."""
        if calls := message.get("tool_calls"):
            names = [f"{STAND_IN}{index}x" for index in range(len(calls))]
            example = calling(ACTION if message["content"].strip() else "", [(name, EXAMPLE[1]) for name in names], 0)
            text = self._template.render([*history, example], TOOLS, prompt=False)
            require(
                all(name in text for name in names),
                "The model's chat template leaves out tool calls. Use a model that was made to call tools.",
            )
            require(
                example["content"] in text,
                "The model's chat template leaves out what a message says beside its tool call, so this model cannot "
                "learn to write it. Remove that text, or use another model.",
            )
