"""Turns messages into token ids through the model's own chat template. Sampled ids are never encoded again."""

import functools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from counterturn.credit.core.records import Probe
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.errors import InputError, RunError, require
from counterturn.envs.core.images import names_in, with_content
from counterturn.envs.core.protocol import Message, Start
from counterturn.envs.core.window import WHOLE, Window
from counterturn.learner.chat.byte_cache import byte_cached
from counterturn.learner.chat.escaping import ReplyEscaper
from counterturn.learner.chat.grammar import Grammars
from counterturn.learner.chat.replies import Replies
from counterturn.learner.chat.template import ACTION, ASSISTANT, CONTENT, QUESTION, ChatTemplate
from counterturn.learner.chat.template_source import replace_template, require_tokens
from counterturn.learner.chat.tool_calls import Syntax, Tools
from counterturn.learner.model.loading import load_config, load_image_processor, load_stops, load_tokenizer
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.tree.prefix_tree import TokenSequence, shared_length
from counterturn.learner.vision.processor import NOT_A_VLM, ImageProcessor

CHARACTERS_PER_TOKEN = 8
"""Few texts have more characters per token. A text that exceeds the context at this rate is measured piecemeal."""


class TooLong(InputError):
    """Raised for a text that is so far beyond the context that it was not tokenised."""


class Chat:
    """A model's tokenizer and chat template. It turns conversations into token ids, and sampled ids into messages.

    Control tokens come only from the chat template and from the policy's own replies. The ids that it returns have
    image token ids in place of the placeholders of images.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: dict[str, Any] | None = None,
        stops: Sequence[int] = (),
        image_processor: ImageProcessor | None = None,
        positions: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.image_processor = image_processor
        self.supplied_template: str | dict[str, str] | None = None
        """The chat template, or several by name, if the recipe gives one in place of the model's own."""
        self._positions = positions
        self._template = ChatTemplate(tokenizer, template or {}, image_processor)
        self._controls = self._template.controls
        self._replies = Replies(self._template)
        self._encoded = byte_cached(self._tokenize)
        ends = [*(self._controls.ids[name] for name in self._replies.ends), tokenizer.eos_token_id, *stops]
        dividers = {self._controls.ids.get(name) for name in self._replies.dividers}
        self.stops = tuple(dict.fromkeys(token for token in ends if token is not None and token not in dividers))
        """The ids that end an action."""
        self.grammars = Grammars(self._template, self._replies, self.stops)
        placeholder = image_processor.placeholder if image_processor else ""
        self._escaper = ReplyEscaper(self._template, self._replies, self.stops, placeholder)

    @classmethod
    def load(cls, model: ModelOptions) -> "Chat":
        """Reads a model's tokenizer, chat template, end tokens and image processor."""
        tokenizer = load_tokenizer(model.path)
        image_processor = load_image_processor(model.path, model.images, tokenizer)
        positions = getattr(load_config(model.path).get_text_config(), "max_position_embeddings", None)
        build = functools.partial(cls, tokenizer, model.template, load_stops(model.path), image_processor, positions)
        own, inline = tokenizer.chat_template, model.template.get("chat_template")
        if not model.chat_template:
            require(
                own or inline,
                f"The model {model.path} has no chat template. Use an instruct model, or set model.chat_template.",
            )
            chat = build()
            chat.supplied_template = tokenizer.get_chat_template(inline) if inline else None
            return chat
        try:
            replace_template(tokenizer, model.chat_template)
            chat = build()
            require_tokens(chat._template, chat._replies, own)
        except InputError as error:
            raise InputError(f"model.chat_template={model.chat_template} cannot be used. {error}") from error
        chat.supplied_template = tokenizer.chat_template
        return chat

    def with_image_ids(self, episode: Episode) -> Episode:
        """Returns the episode, or a copy of it with image token ids in its contexts if it has images."""
        if not any(turn.images for turn in episode.turns):
            return episode
        if not self.image_processor:
            raise InputError(NOT_A_VLM)
        return self.image_processor.episode_with_image_ids(episode)

    def restore_placeholders(self, episode: Episode, turn: Turn) -> None:
        """Turns the image token ids of a turn's new context back into placeholders, and notes its images' names."""
        if self.image_processor:
            self.image_processor.restore_placeholders(turn, names_in(episode.messages()))

    def encode(self, text: str) -> list[int]:
        """Tokenises trusted text, in which a control token counts as one unless it is escaped."""
        return self._encoded(text).tolist()

    def message(
        self, action: list[int], tools: Tools | None = None, turn: int = 0, context: Sequence[int] = ()
    ) -> Message:
        """Returns a sampled action as the environment reads it. A call inside the reasoning is no call.

        `context` is what the action was sampled after. Only its end is read, which may have opened the reasoning.
        """
        action = action[:-1] if action[-1] in self.stops else action
        text = self._escaper.text_of(action)
        opening = self._replies.opening_after_tool
        opened = self._replies.opened or (
            opening and self._template.decode(list(context[-len(opening) :])).endswith(opening)
        )
        return self._replies.read(text, tools, turn, bool(opened))

    @property
    def call_syntax(self) -> Syntax | None:
        """How to read tool calls. It is None if the template writes none, or writes them in an unknown way."""
        return self._replies.call_syntax

    def require_calls(self, tools: Tools) -> None:
        """Raises `InputError` if there are tools, and no call of the model's could be read."""
        if tools and not self.call_syntax:
            unknown = self._replies.writes_calls
            calls = "tool calls in a syntax that Counterturn does not read" if unknown else "no tool calls"
            raise InputError(
                f"The model's chat template writes {calls}, so no call would reach the environment. "
                "Name another template in model.chat_template, or describe the tools in the prompt, not in Start.tools."
            )

    def appends(self, tools: Tools) -> bool:
        """Says whether the template lets a context grow from the one before. Otherwise it must be rendered afresh."""
        return self._replies.appends(bool(tools))

    def next_context(self, episode: Episode, tokens: list[int], hidden: int = 0, limit: int | None = None) -> list[int]:
        """Returns what the policy sees next, given the last turn's context and action, less the first `hidden` turns.

        It raises `TooLong` if the new messages are far beyond `limit` tokens, or by default the model's positions.
        """
        seen = _with_cue(episode.turns[-1].observation if episode.turns else episode.prompt, episode.cue)
        self._require_room("".join(message["content"].strip() for message in seen), limit)
        return self._context(episode, len(episode.turns) - 1, hidden, tokens, seen, [])

    def following(self, prompt: Start, sampled: list[int], messages: list[Message]) -> list[int]:
        """Returns the ids that put `messages` after a reply, and open the next one."""
        # A template that moves the system prompt or the tools to the last message would show them a second time.
        return self._following(prompt if self.appends(prompt.tools) else Start(QUESTION), sampled, messages, [])

    def action(self, message: Message, episode: Episode) -> list[int]:
        """Returns the ids of a next action that no sampler wrote."""
        return self.encode(self._action_text(message, episode.messages()))

    def probes(self, group: Group, probes: Sequence[Probe]) -> Iterator[TokenSequence]:
        """Yields each probe's sequence: its edited history as the sampler would have seen it, then the ids to score.

        Episodes with images must have been through `with_image_ids`.
        """
        asked = {probe.episode for probe in probes}
        contexts = {index: list(group.episodes[index].contexts()) for index in asked}

        def sequence(probe: Probe) -> TokenSequence:
            episode = group.episodes[probe.episode]
            if not -(probe.contents is None) <= probe.turn < len(episode.turns) - (probe.text is None):
                raise RunError(
                    f"{probe} asks about a turn that an episode of {len(episode.turns)} turns does not have."
                )
            turn, after = episode.turns[probe.turn], episode.turns[min(probe.turn + 1, len(episode.turns) - 1)]
            seen = turn.observation if probe.turn >= 0 else episode.prompt
            observation = self._within_reach(probe.edited(seen))
            pieces = []
            if probe.same_length and (probe.contents is not None or not names_in(seen)):
                pieces = [self._fitted(new, old) for new, old in zip(observation, seen, strict=True)]
                observation = [with_content(message, CONTENT) for message in observation]
            tokens = contexts[probe.episode][probe.turn] + turn.written()
            observation = _with_cue(_with_cue(observation, probe.hint), episode.cue if probe.text is None else "")
            context = self._context(episode, probe.turn, after.hidden, tokens, observation, pieces)
            if probe.text is None:
                return TokenSequence(np.array(context + after.written()), np.array(after.positions(len(context))))
            lead, tags = (self._replies.lead, self._escaper.reply_tags) if probe.as_reply else ("", set())
            ids = self.encode(self._controls.escape(probe.prefix + probe.text, tags))
            given = shared_length(ids[:-1], self.encode(self._controls.escape(probe.prefix, tags)))
            return TokenSequence.of(context + self.encode(lead) + ids[:given], ids[given:])

        def hinted(probe: Probe) -> TokenSequence | None:
            """Returns the sequence of a probe with a hint, unless the model has too few positions for it."""
            try:
                found = sequence(probe)
            except TooLong:
                return None
            return found if len(found.ids) <= (self._positions or len(found.ids)) else None

        for probe in probes:
            yield (hinted(probe) if probe.hint else None) or sequence(replace(probe, hint=""))

    def tokenize(self, episode: Episode, limit: int | None = None, window: Window = WHOLE) -> None:
        """Gives ids to the turns of an episode that no sampler wrote, such as a transcript."""
        tokens: list[int] = []
        episode.rerendered = True
        for index, turn in enumerate(episode.turns):
            context, turn.hidden = window.fit(episode.turns[:index], functools.partial(self._before, episode, index))
            history = episode.shown(index, turn.hidden).messages
            prompt = self._render(history, episode.tools, episode)
            text = self._action_text(turn.message, history)
            both = self.encode(prompt + text)
            # Encoded in place, an action gets no space that a tokenizer puts at the start of a text.
            turn.action = both[len(context) :] if both[: len(context)] == context else self.encode(text)
            set_context(turn, context, tokens)
            self.restore_placeholders(episode, turn)
            tokens = context + turn.action
            require(
                limit is None or len(tokens) <= limit,
                f"Turn {index + 1} ends at token {len(tokens)}, and the model has {limit} positions.",
            )

    def _before(self, episode: Episode, index: int, hidden: int) -> list[int]:
        """Returns the context of turn `index`, rendered afresh without the first `hidden` turns."""
        return self.encode(self._render(episode.shown(index, hidden).messages, episode.tools, episode))

    def _action_text(self, message: Message, history: list[Message]) -> str:
        after_tool = bool(history) and history[-1]["role"] == "tool"
        return self._replies.write(self._escaper.escaped(message, None), after_tool)

    def _following(
        self, prompt: Start, sampled: list[int], messages: list[Message], pieces: Sequence[list[int]]
    ) -> list[int]:
        text = self._render([*prompt.messages, ASSISTANT, *messages], prompt.tools)
        ids = self._splice(text.split(ACTION, 1)[1], pieces)
        if sampled[-1] not in self.stops:  # Where the reply was cut, the template's own closing stays.
            return ids
        if self._replies.end:
            return ids[len(self.encode(self._replies.closing)) :]
        return ids[1:] if ids[:1] == sampled[-1:] else ids  # The next role's own token ended the reply.

    def _context(
        self, episode: Episode, index: int, hidden: int, tokens: list[int], seen: list[Message], pieces: list[list[int]]
    ) -> list[int]:
        """Returns the context that would follow turn `index` if its observation had been `seen`.

        `pieces` take the place of each `CONTENT`. The observation of turn -1 is the prompt.
        """
        if index < 0:
            return self._splice(self._render(seen, episode.tools), pieces)
        if (turn := episode.turns[index]).history is not None:
            return self._splice(self._render(turn.history + seen, turn.tools, episode), pieces)
        if not episode.rerendered:
            prompt = episode.shown(index, hidden=index)
            if (next_roles := self._replies.next_roles) and self._template.decode(tokens[-1:]) in next_roles.values():
                # GLM ends a reply with the token of the role that it expects next. The true role's takes its place.
                return tokens[:-1] + self._following(prompt, [-1], seen, pieces)
            return tokens + self._following(prompt, turn.action, seen, pieces)
        before = episode.shown(index, hidden)
        return self._splice(self._render([*before.messages, turn.message, *seen], before.tools, episode), pieces)

    def _fitted(self, new: Message, old: Message) -> list[int]:
        """Returns the ids of the new message's content, cut or padded with its last id to the old one's length."""
        ids, real = (
            self.encode(self._controls.escape(message["content"])) for message in (new, self._within_reach([old])[0])
        )
        length = len(real)
        if names_in([old]):  # Images count too, with what the template puts around each.
            whole, bare = (self._render([message | QUESTION[0]], []) for message in (old, {}))
            length += len(self.encode(whole)) - len(self.encode(bare))
        return (ids + ids[-1:] * length)[:length]

    def _splice(self, text: str, pieces: Sequence[list[int]]) -> list[int]:
        """Encodes a text, with one of `pieces` in place of each of its last occurrences of `CONTENT`."""
        first, *rest = text.rsplit(CONTENT, len(pieces))
        return self.encode(first) + [
            i for piece, after in zip(pieces, rest, strict=True) for i in piece + self.encode(after)
        ]

    def _render(self, messages: list[Message], tools: Tools, episode: Episode | None = None) -> str:
        self._require_room(
            "".join(message["content"].strip() for message in messages if message["role"] != "assistant")
        )
        turns = {turn.message["content"]: turn for turn in episode.turns} if episode else {}
        escaped = [
            self._escaper.escaped(message, turns.get(message["content"])) if message["role"] == "assistant" else message
            for message in messages
        ]
        return self._template.render(escaped, tools)

    def _within_reach(self, observation: list[Message]) -> list[Message]:
        """Empties an observation that is `TooLong`. It ended its episode, and the policy never saw it."""
        try:
            self._require_room("".join(message["content"].strip() for message in observation))
        except TooLong:
            return [with_content(message, "") for message in observation]
        return observation

    def _require_room(self, text: str, limit: int | None = None) -> None:
        """Tokenises ever longer starts of a long text, and raises `TooLong` once one fills the context twice over."""
        if not (limit := limit or self._positions):
            return
        size = limit * CHARACTERS_PER_TOKEN
        while size < len(text):
            if len(self._controls.encode(text[:size].encode(errors="replace").decode())) > 2 * limit:
                raise TooLong(f"A text of {len(text)} characters is far more than the context's {limit} tokens.")
            size *= 2

    def _tokenize(self, text: str) -> "array[int]":
        self._require_room(text)
        text, names = self.image_processor.spelled(text) if self.image_processor else (text, [])
        ids = self._controls.encode(text)
        return array("q", self.image_processor.with_image_ids(ids, names) if self.image_processor else ids)


def _with_cue(messages: list[Message], cue: str) -> list[Message]:
    """Adds the cue as the user's. It joins a last user message, since some templates refuse two in a row."""
    if not cue:
        return messages
    if messages and messages[-1]["role"] == "user":
        return [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}\n\n{cue}"}]
    return [*messages, {"role": "user", "content": cue}]


def kept_length(context: list[int], previous: list[int]) -> int:
    """Returns how many of the previous tokens begin a context. Mostly all do, which needs no arrays to find."""
    return len(previous) if context[: len(previous)] == previous else shared_length(context, previous)


def set_context(turn: Turn, context: list[int], previous: list[int]) -> None:
    """Stores a turn's context as its difference from the previous turn's context and action."""
    turn.kept = kept_length(context, previous)
    turn.suffix = context[turn.kept :]
