"""Renders messages with a model's chat template, so that each is shown once and its text stays text."""

import json
import re
import uuid
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b
from typing import Any

from jinja2 import Environment, TemplateError, meta

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.images import names_in
from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.calls import CLOSE, OPEN
from counterturn.learner.chat.byte_cache import byte_cached
from counterturn.learner.chat.message_roles import choices, with_roles
from counterturn.learner.chat.tool_calls import EXAMPLE, Tools, calling, for_template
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
        self._tokenizer = tokenizer
        self._arguments = arguments
        self._image_processor = image_processor
        sources = [tokenizer.get_chat_template(arguments.get("chat_template"), tools) for tools in (None, TOOLS)]
        self.source = "\n".join(dict.fromkeys(sources))
        self.controls = ControlTokens(tokenizer, self.source)
        # A group's episodes share their prompt and tools, and most conversations share their order of roles.
        self._rendered = byte_cached(self._render)
        self._changes = byte_cached(self._choose_changes)
        self._tools = byte_cached(lambda tools: json.dumps(self.controls.escape_data(json.loads(tools))))
        self._short_ids = False
        """Some of Mistral's templates refuse any other call id than nine letters and digits."""
        self._calls_as_text = False
        """SmolLM3's template asks for JSON in `<tool_call>`, and expects the calls to be part of the content."""
        call = for_template(calling("", [EXAMPLE], 0))
        self._short_ids = not self._accepts(call) and self._accepts(_with_short_ids(call))
        self._calls_as_text = self._asks_for_calls_that_it_drops()
        self._require_arguments()

    def render(self, messages: list[Message], tools: Tools, prompt: bool = True) -> str:
        """Returns the text of a conversation, followed by the generation prompt if `prompt` is true."""
        return self._rendered(json.dumps([messages, tools, prompt]))

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field of a message that the template writes as reasoning, if there is one."""
        for field in REASONING_FIELDS:
            with suppress(InputError):
                if REASONING in self._apply([*QUESTION, ASSISTANT | {field: REASONING}], [], prompt=False):
                    return field
        return None

    def _accepts(self, call: Message) -> bool:
        with suppress(InputError):
            return bool(self._apply([*QUESTION, call], TOOLS, prompt=False))
        return False

    def _asks_for_calls_that_it_drops(self) -> bool:
        with suppress(InputError):
            text = self._apply([*QUESTION, for_template(calling("", [(ACTION, {})], 0))], TOOLS, prompt=False)
            return OPEN in text and ACTION not in text
        return False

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
                    f"template.{key} has no effect on the chat template of {self._tokenizer.name_or_path}. "
                    f"Remove it or correct it. {suggest(key, known)}",
                )

    def _render(self, arguments: str) -> str:
        given, tools, prompt = json.loads(arguments)
        require(self._image_processor or not names_in(given), NOT_A_VLM)
        outline = [(message["role"], len(message.get("tool_calls") or ())) for message in given]
        changes = tuple(self._changes(json.dumps([outline, bool(tools), prompt])).split())
        messages = [self._prepared(message) for message in with_roles(given, changes)]
        tools = json.loads(self._tools(json.dumps(tools)))
        try:
            text = self._apply(messages, tools, prompt)
        except InputError:  # Some templates refuse an empty message, which a policy may well sample.
            text = self._apply(
                [message | {"content": message["content"] or BREAK} for message in messages], tools, prompt
            )
        return self._image_processor.named(text, given) if self._image_processor else text

    def _prepared(self, message: Message) -> Message:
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
        if self.reasoning_field and not reasoning and THOUGHT in content and (inline := INLINE.match(content)):
            reasoning, content = inline[1].strip("\n"), inline[2]
        if reasoning and self.reasoning_field:
            return message | {self.reasoning_field: reasoning, "content": content}
        return message | {"content": with_reasoning(reasoning, content) if reasoning else content}

    def _choose_changes(self, arguments: str) -> str:
        """Names the mildest changes of roles under which the template shows each message of an outline once."""
        outline, has_tools, prompt = json.loads(arguments)
        messages = [_stand_in(index, role, calls) for index, (role, calls) in enumerate(outline)]
        # A template may move the system prompt, and may leave out what the assistant says beside a call.
        wanted = [index for index, (_, calls) in enumerate(outline) if not calls]
        opening = next((index for index, (role, _) in enumerate(outline) if role != "system"), len(outline))
        refusals = []
        for changes in choices(messages):
            try:
                text = self._apply(with_roles(messages, changes), TOOLS if has_tools else [], prompt)
            except InputError as error:
                refusals.append(error)
                continue
            shown = [index for index in map(int, re.findall(rf"{STAND_IN}(\d+)x", text)) if not outline[index][1]]
            if sorted(shown) == wanted and [index for index in shown if index >= opening] == wanted[opening:]:
                return " ".join(changes)
        if refusals:
            raise refusals[0]
        roles = ", ".join(role for role, _ in outline[-8:])
        raise InputError(f"The model's chat template leaves out or repeats a message, of those from: {roles}.")

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        messages = [_with_calls_as_text(message) for message in messages] if self._calls_as_text else messages
        messages = (
            [self._image_processor.with_parts(message) for message in messages] if self._image_processor else messages
        )
        messages = [_with_short_ids(message) for message in messages] if self._short_ids else messages
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=prompt, tokenize=False, **self._arguments
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refuses these messages: {error}") from error
        return text


def with_reasoning(reasoning: str, content: str) -> str:
    """Writes reasoning in front of a content, as the environment sees it."""
    return f"{THINK}\n{reasoning.strip()}\n{THOUGHT}\n\n{content}"


def _stand_in(index: int, role: str, calls: int) -> Message:
    content = f"{STAND_IN}{index}x"
    if calls:
        return for_template(calling(content, [EXAMPLE] * calls, 0))
    return (RESULT if role == "tool" else {}) | {"role": role, "content": content}


def _with_calls_as_text(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    functions = ({key: call["function"][key] for key in ("name", "arguments")} for call in calls)
    texts = [f"{OPEN}\n{json.dumps(function, ensure_ascii=False)}\n{CLOSE}" for function in functions]
    return message | {"content": "\n".join(filter(None, [message["content"], *texts]))}


def _with_short_ids(message: Message) -> Message:
    def short(identity: Any) -> str:
        fits = isinstance(identity, str) and len(identity) == 9 and identity.isalnum()
        return str(identity) if fits else blake2b(ascii(identity).encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in calls]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message
