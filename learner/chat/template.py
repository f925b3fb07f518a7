"""Renders messages with a model's chat template, so that each is shown once and its text stays text."""

import json
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import Environment, TemplateError, meta

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.images import names_in
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.replies import REASONING as REASONING_TAGS
from counterturn.envs.toolkit.calls import OPEN
from counterturn.learner.chat.byte_cache import byte_cached
from counterturn.learner.chat.message_roles import choices, with_roles
from counterturn.learner.chat.tool_calls import (
    EXAMPLE,
    Tools,
    calling,
    for_template,
    with_arguments_as_text,
    with_calls_as_text,
    with_named_results,
    with_short_ids,
)
from counterturn.learner.control_tokens import BREAK, THINK, THOUGHT, ControlTokens
from counterturn.learner.vision.processor import NOT_A_VLM, ImageProcessor

STAND_IN = uuid.uuid4().hex
"""Texts that begin with this stand in for content, to find where a template puts it. No outside text can hold it."""
ACTION, CONTENT, REASONING = (f"{STAND_IN}{name}" for name in ("action", "content", "reasoning"))
ASSISTANT = {"role": "assistant", "content": ACTION}
QUESTION = [{"role": "user", "content": "?"}]
SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": ["word"]}
TOOLS = [{"type": "function", "function": {"name": EXAMPLE[0], "description": "Looks up.", "parameters": SCHEMA}}]
RESULT = {"role": "tool", "name": EXAMPLE[0], "tool_call_id": "call_0_0", "content": "?"}
UNNAMED_RESULT = {key: value for key, value in RESULT.items() if key != "name"}
CALL = for_template(calling("", [EXAMPLE], 0))
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
OUR_ARGUMENTS = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
INLINE = re.compile(rf"\s*(?:{THINK})?(.*?){THOUGHT}\n*(.*)", re.DOTALL)
"""Splits a content into its reasoning and the rest."""


class ChatTemplate:
    """A tokenizer's chat template, with the run's arguments.

    What it renders is escaped as `control_tokens` describes. It escapes everything itself but the content of assistant
    messages, since only its caller knows which control tokens the policy sampled.
    """

    def __init__(self, tokenizer: Any, arguments: dict[str, Any], image_processor: ImageProcessor | None) -> None:
        self.tokenizer = tokenizer
        self._arguments = arguments
        self._image_processor = image_processor
        sources = [tokenizer.get_chat_template(arguments.get("chat_template"), tools) for tools in (None, TOOLS)]
        self.source = "\n".join(dict.fromkeys(sources))
        self.controls = ControlTokens(tokenizer, self.source)
        # A group's episodes share their prompt and tools, and most conversations share their order of roles.
        self._rendered = byte_cached(self._render)
        self._changes = byte_cached(self._choose_changes)
        self._tools = byte_cached(lambda tools: json.dumps(self.controls.escape_data(json.loads(tools))))
        known = (tags for tags in REASONING_TAGS.items() if tags[1] in self.controls.ids and tags[1] in self.source)
        self.reasoning_tags = (THINK, THOUGHT) if THOUGHT in self.source else next(known, (THINK, THOUGHT))
        """The marks that open and close the model's reasoning."""
        self._conversions: list[Callable[[list[Message]], list[Message]]] = []
        """What must be done to calls and their results before this template can write them."""
        self._choose_conversions()
        self._require_arguments()

    def render(self, messages: list[Message], tools: Tools, prompt: bool = True) -> str:
        """Returns the text of a conversation, followed by the generation prompt if `prompt` is true."""
        return self._rendered(json.dumps([messages, tools, prompt]))

    def decode(self, ids: list[int]) -> str:
        """Returns the text of ids, with their control tokens and with its spaces as they are."""
        text: str = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field of a message that the template writes as reasoning, if there is one."""
        return self._field_shown(ASSISTANT)

    @cached_property
    def _call_reasoning_field(self) -> str | None:
        """The same for a message with calls, the only kind whose reasoning some of Gemma 4's templates write."""
        return self.reasoning_field or self._field_shown(CALL)

    def _field_shown(self, message: Message) -> str | None:
        return next((field for field in REASONING_FIELDS if REASONING in self._try(message | {field: REASONING})), None)

    @cached_property
    def _refuses_speech(self) -> bool:
        """Whether a message with calls may have no text, as for Mistral v0.3. Other templates just leave it out."""
        return bool(self._try(CALL) and not self._try(CALL | {"content": ACTION}))

    @cached_property
    def _refuses_speech_with_reasoning(self) -> bool:
        """Whether a message with calls may have only one of the two, as in gpt-oss's template."""
        field = self._call_reasoning_field
        return bool(field and self._try(CALL) and not self._try(CALL | {"content": ACTION, field: REASONING}))

    @cached_property
    def _speaks_after_results(self) -> bool:
        """Whether text beside a call is written after its result. Gemma 4's templates then end the model's turn."""
        return ACTION in self._try(CALL | {"content": ACTION}, RESULT | {"content": CONTENT}).partition(CONTENT)[2]

    def _try(self, *messages: Message) -> str:
        """Returns the text of a question and these messages, or an empty text if the template refuses them."""
        with suppress(InputError):
            return self._apply([*QUESTION, *messages], tools_for(messages[0]), prompt=False)
        return ""

    def _choose_conversions(self) -> None:
        """Keeps each conversion that mends a fault of the template's text for a call and its result."""

        def keep(conversion: Callable[[list[Message]], list[Message]], needed: Callable[[], bool]) -> None:
            if needed():
                self._conversions.append(conversion)
                if needed():
                    self._conversions.pop()

        def lacks_short_ids() -> bool:
            text = self._try(CALL, RESULT)
            return not text or ("[TOOL_CALLS]" in text and RESULT["tool_call_id"] in text)

        keep(with_short_ids, lacks_short_ids)
        keep(with_arguments_as_text, lambda: not (text := self._try(CALL)) or str(EXAMPLE[1]) in text)
        keep(with_named_results, lambda: not self._try(CALL, UNNAMED_RESULT))
        call = for_template(calling("", [(ACTION, {})], 0))
        keep(with_calls_as_text, lambda: OPEN in (text := self._try(call)) and ACTION not in text)

    def _already_meets(self, key: str) -> bool:
        """Says whether the argument is `enable_thinking`, set to what the generation prompt does anyway."""
        if key != "enable_thinking":
            return False
        always = self._apply(QUESTION, [], prompt=True).rstrip().endswith(THINK)
        return self._arguments[key] is always

    def _require_arguments(self) -> None:
        """Raises `InputError` for an argument that would have no effect on the template."""
        if given := sorted(self._arguments.keys() - {"chat_template"}):
            source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", self.source)  # Transformers' own tag.
            try:
                tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
                known = sorted(meta.find_undeclared_variables(tree) - OUR_ARGUMENTS)
            except TemplateError as error:
                raise InputError(f"The model's chat template cannot be read: {error}") from error
            for key in given:
                require(
                    key in known or self._already_meets(key),
                    f"template.{key} has no effect on the chat template of {self.tokenizer.name_or_path}. "
                    f"Remove it or correct it. {suggest(key, known)}",
                )

    def _render(self, arguments: str) -> str:
        given, tools, prompt = json.loads(arguments)
        require(self._image_processor or not names_in(given), NOT_A_VLM)
        outline = [(message["role"], len(message.get("tool_calls") or ())) for message in given]
        changes = tuple(self._changes(json.dumps([outline, bool(tools), prompt])).split())
        messages = with_roles(given, changes)
        messages = [self._prepared(message, is_last=message is messages[-1]) for message in messages]
        tools = tools and json.loads(self._tools(json.dumps(tools)))
        try:
            text = self._apply(messages, tools, prompt)
        except InputError:
            text = self._apply(list(map(self._harmless, messages)), tools, prompt)
        return self._image_processor.named(text, given) if self._image_processor else text

    def _harmless(self, message: Message) -> Message:
        """Mends what a policy may sample and some templates refuse: an empty message, or a misplaced control token."""
        if message["role"] == "assistant":
            keep = {THINK, THOUGHT, *self.reasoning_tags}
            texts = (key for key in ("content", *REASONING_FIELDS) if isinstance(message.get(key), str))
            message = message | {key: self.controls.escape(message[key], keep) for key in texts}
        stays_empty = "tool_calls" in message and self._refuses_speech
        return message if message["content"] or stays_empty else message | {"content": BREAK}

    def _prepared(self, message: Message, is_last: bool) -> Message:
        """Escapes a message, and puts any reasoning where this template looks for it."""
        is_assistant = message["role"] == "assistant"
        trusted = ["content"] * is_assistant + ["role"] * message["role"].isidentifier()
        message = {
            key: value if key in trusted else self.controls.escape_data(value)
            for key, value in for_template(message).items()
        }
        if not is_assistant:
            return message
        reasoning, content = message.pop("reasoning_content", None), message["content"]
        has_calls = "tool_calls" in message
        field = self._call_reasoning_field if has_calls else self.reasoning_field
        opening, closing = self.reasoning_tags
        if (field or closing != THOUGHT) and not reasoning:
            if THOUGHT in content and (inline := INLINE.match(content)):
                reasoning, content = inline[1].strip("\n"), inline[2]
            elif content.startswith(THINK) and THOUGHT not in self.source and not is_last:  # The reasoning was cut.
                reasoning, content = content.removeprefix(THINK).strip("\n"), ""
        if has_calls and self._refuses_speech:
            reasoning, content = reasoning if field else None, ""
        if has_calls and content:
            misplaced = self._speaks_after_results and not is_last and content.strip()
            if misplaced or (reasoning and self._refuses_speech_with_reasoning):
                reasoning, content = "\n\n".join(filter(None, [reasoning, content])), ""
        if not reasoning:
            return message | {"content": content}
        if field:
            return message | {field: reasoning, "content": content}
        if closing != THOUGHT:
            return message | {"content": f"{opening}\n{reasoning}\n{closing}{content}"}
        return message | {"content": with_reasoning(reasoning, content)}

    def _choose_changes(self, arguments: str) -> str:
        """Names the mildest changes of roles under which the template shows each message of an outline once."""
        outline, has_tools, prompt = json.loads(arguments)
        messages = [self._stand_in(index, role, calls) for index, (role, calls) in enumerate(outline)]
        wanted = [index for index, (_, calls) in enumerate(outline) if not calls]
        # A template may move the system prompt.
        opening = next((index for index, (role, _) in enumerate(outline) if role != "system"), len(outline))
        refusals = []
        for changes in choices(messages):
            try:
                text = self._apply(with_roles(messages, changes), TOOLS if has_tools else [], prompt)
            except InputError as error:
                refusals.append(error)
                continue
            shown = list(map(int, re.findall(rf"{STAND_IN}(\d+)x", text)))
            if sorted(shown) == wanted and [index for index in shown if index >= opening] == wanted[opening:]:
                return " ".join(changes)
        if refusals:
            raise refusals[0]
        roles = ", ".join(role for role, _ in outline[-8:])
        raise InputError(f"The model's chat template leaves out or repeats a message, of those from: {roles}.")

    def _stand_in(self, index: int, role: str, calls: int) -> Message:
        if calls:  # What it says beside a call is not looked for, since a template may leave that out.
            return for_template(calling("" if self._refuses_speech else "?", [EXAMPLE] * calls, 0))
        return (RESULT if role == "tool" else {}) | {"role": role, "content": f"{STAND_IN}{index}x"}

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        for conversion in self._conversions:
            messages = conversion(messages)
        messages = (
            [self._image_processor.with_parts(message) for message in messages] if self._image_processor else messages
        )
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=prompt, tokenize=False, **self._arguments
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refuses these messages: {error}") from error
        return text


def tools_for(message: Message) -> Tools:
    """Returns the tools to render an example with. Some tokenizers have a second template, for when there are any."""
    return TOOLS if message.get("tool_calls") else []


def with_reasoning(reasoning: str, content: str) -> str:
    """Writes reasoning in front of a content, as the environment sees it."""
    return f"{THINK}\n{reasoning.strip()}\n{THOUGHT}\n\n{content}"
