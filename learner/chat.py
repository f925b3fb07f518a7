"""Turns messages into token ids through the model's own chat template. Sampled ids are never encoded again."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import GenerationConfig

from counterturn.credit.protocol import Probe
from counterturn.envs.episode import Episode, Group, Turn
from counterturn.envs.errors import InputError, RunError, require
from counterturn.envs.images import names_in, with_content
from counterturn.envs.protocol import Message, Start
from counterturn.envs.window import WHOLE, Window
from counterturn.learner.models import ModelOptions, load_sight, load_tokenizer
from counterturn.learner.sight import CANNOT_SEE, Sight
from counterturn.learner.tool_calls import EXAMPLE, Syntax, Tools, calling, for_template, syntax_of
from counterturn.learner.tree import Text, shared_length

# These stand in for content, to find where a template puts it.
ACTION, CONTENT = "\U0010fffcaction-5e1f", "\U0010fffccontent-5e1f"
ASSISTANT = {"role": "assistant", "content": ACTION}
QUESTION = [{"role": "user", "content": "?"}]
THINK, THOUGHT = "<think>", "</think>"


class Chat:
    """The ids that it gives have marks in place of the placeholders of images."""

    def __init__(
        self,
        tokenizer: Any,
        template: dict[str, Any] | None = None,
        stops: Sequence[int] = (),
        sight: Sight | None = None,
    ) -> None:
        self.tokenizer, self._arguments, self.sight = tokenizer, template or {}, sight
        # A group's episodes share their prompt, and its probes their placeholder.
        self._rendered = functools.lru_cache(256)(self._apply_template)
        self._encoded = functools.lru_cache(256)(self._tokenize)
        before, found, after = self._render([*QUESTION, ASSISTANT], [], prompt=False).partition(ACTION)
        require(found, "The model's chat template leaves out the assistant's messages.")
        prompt = self._render(QUESTION, [])
        lead = before.removeprefix(prompt)
        self._lead = lead if lead.isspace() else ""
        self._opened = prompt[prompt.rindex(THINK) :] if prompt.rstrip().endswith(THINK) else ""
        """The start of the reasoning, where the template writes it for the policy."""
        marks = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        end = re.search("|".join(map(re.escape, sorted(marks, key=len, reverse=True))), after) if marks else None
        self._closing = after[: end.end()] if end else after
        """What the template writes after an action's content, through its end-of-turn token."""
        self._end = end.group() if end else ""
        ends = [*self.encode(self._end)[-1:], tokenizer.eos_token_id, *stops]
        self.stops = tuple(dict.fromkeys(token for token in ends if token is not None))
        """The ids that end an action."""

    @classmethod
    def load(cls, model: ModelOptions) -> "Chat":
        tokenizer, stops = load_tokenizer(model.path), None
        with suppress(OSError):  # The file is optional, and nothing but its end tokens is taken from it.
            stops = GenerationConfig.from_pretrained(model.path).eos_token_id
        sight = load_sight(model.path, model.images, tokenizer)
        return cls(tokenizer, model.template, [stops] if isinstance(stops, int) else stops or (), sight)

    def marked(self, episode: Episode) -> Episode:
        """A copy whose contexts tell its images apart."""
        if not any(turn.images for turn in episode.turns):
            return episode
        if not self.sight:
            raise InputError(CANNOT_SEE)
        return self.sight.marked_episode(episode)

    def unmark(self, episode: Episode, turn: Turn) -> None:
        """Leaves a turn whose context has just been set with the model's own ids, and the names of its images."""
        if self.sight:
            self.sight.unmark(turn, names_in(episode.messages()))

    def encode(self, text: str) -> list[int]:
        return list(self._encoded(text))

    def message(self, action: list[int], tools: Tools | None = None, turn: int = 0) -> Message:
        """A sampled action as the environment reads it. A call inside the reasoning is no call."""
        ids = action[:-1] if action[-1] in self.stops else action
        text = self._opened + self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if tools and self.call_syntax:
            reasoning, end, rest = text.rpartition(THOUGHT)
            said, unclosed, more = rest.partition(THINK)
            said, calls = self.call_syntax(said, tools)
            if calls:
                return calling(f"{reasoning}{end}{said}{unclosed}{more}".rstrip(), calls, turn)
        return {"role": "assistant", "content": text}

    @functools.cached_property
    def call_syntax(self) -> Syntax | None:
        """None where the template writes no tool calls, or writes them in a way that is not known here."""
        with suppress(InputError):
            text = self._action_text(calling("", [EXAMPLE], 0), QUESTION, [])
            return syntax_of(text.rpartition(THOUGHT)[2].removesuffix(self._end))
        return None

    def next_context(self, episode: Episode, tokens: list[int], hidden: int = 0) -> list[int]:
        """What the policy sees next, given the context and action of the last turn, less the first `hidden` turns."""
        seen = _with_cue(episode.turns[-1].observation if episode.turns else episode.prompt, episode.cue)
        return self._context(episode, len(episode.turns) - 1, hidden, tokens, seen, [])

    def following(
        self, prompt: Start, sampled: list[int], messages: list[Message], pieces: Sequence[list[int]] = ()
    ) -> list[int]:
        """The ids that put `messages` after a reply, and open the next one."""
        text = self._render([*prompt.messages, ASSISTANT, *messages], prompt.tools)
        ids = self._splice(text.split(ACTION, 1)[1], pieces)
        # Where the reply was cut, the template's own closing stays.
        return ids[len(self.encode(self._closing)) :] if sampled[-1] in self.stops and self._end else ids

    def action(self, message: Message, episode: Episode) -> list[int]:
        """The ids of a next action that no sampler wrote."""
        return self.encode(self._action_text(message, episode.messages(), episode.tools))

    def probes(self, group: Group, probes: Sequence[Probe]) -> Iterator[Text]:
        """Each probe's edited history, rendered as the sampler would have seen it, then the ids to score.

        Episodes with images must be `marked`.
        """
        asked = {probe.episode for probe in probes}
        contexts = {index: list(group.episodes[index].contexts()) for index in asked}
        for probe in probes:
            episode = group.episodes[probe.episode]
            if not -(probe.contents is None) <= probe.turn < len(episode.turns) - (probe.text is None):
                raise RunError(
                    f"{probe} asks about a turn that an episode of {len(episode.turns)} turns does not have."
                )
            turn, after = episode.turns[probe.turn], episode.turns[min(probe.turn + 1, len(episode.turns) - 1)]
            seen = turn.observation if probe.turn >= 0 else episode.prompt
            observation, pieces = probe.edited(seen), []
            if probe.same_length and (probe.contents is not None or not names_in(seen)):
                pieces = [self._fitted(new, old) for new, old in zip(observation, seen, strict=True)]
                observation = [with_content(message, CONTENT) for message in observation]
            tokens = contexts[probe.episode][probe.turn] + turn.written()
            observation = _with_cue(observation, episode.cue if probe.text is None else "")
            context = self._context(episode, probe.turn, after.hidden, tokens, observation, pieces)
            if probe.text is None:
                yield Text(np.array(context + after.written()), np.array(after.positions(len(context))))
            else:
                lead = self._action_text(ASSISTANT, QUESTION, []).partition(ACTION)[0] if probe.as_reply else ""
                yield Text.of(context + self.encode(lead), self.encode(probe.text))

    def tokenize(self, episode: Episode, limit: int | None = None, window: Window = WHOLE) -> None:
        """Gives ids to the turns of an episode that no sampler wrote, such as a transcript."""
        tokens: list[int] = []
        episode.rerendered = True
        for index, turn in enumerate(episode.turns):
            context, turn.hidden = window.fit(episode.turns[:index], functools.partial(self._before, episode, index))
            history = episode.shown(index, turn.hidden).messages
            prompt = self._render(history, episode.tools)
            text = self._action_text(turn.message, history, episode.tools)
            both = self.encode(prompt + text)
            # Encoded in place, an action gets no space that a tokenizer puts at the start of a text.
            turn.action = both[len(context) :] if both[: len(context)] == context else self.encode(text)
            set_context(turn, context, tokens)
            self.unmark(episode, turn)
            tokens = context + turn.action
            require(
                limit is None or len(tokens) <= limit,
                f"Turn {index + 1} ends at token {len(tokens)}, and the model has {limit} positions.",
            )

    def _before(self, episode: Episode, index: int, hidden: int) -> list[int]:
        return self.encode(self._render(episode.shown(index, hidden).messages, episode.tools))

    def _action_text(self, message: Message, history: list[Message], tools: list[dict[str, Any]]) -> str:
        reasons = self._opened or message.get("reasoning_content")
        if not (reasons or message.get("tool_calls")):
            return f"{self._lead}{message['content']}{self._closing}"
        whole = self._render([*history, message], tools, prompt=False)
        require(
            not message.get("tool_calls")
            or whole != self._render([*history, ASSISTANT | {"content": message["content"]}], tools, prompt=False),
            "The model's chat template leaves out tool calls. Use a model that was made to call tools.",
        )
        # The action begins where the prompt ends, less any empty reasoning that the template writes for a message.
        from_prompt = reasons or THOUGHT in message["content"]
        before = self._render(history if from_prompt else [*history, ASSISTANT], tools, prompt=bool(from_prompt))
        text = ("" if from_prompt else self._lead) + whole[shared_length([*whole], [*before]) :]
        return text[: text.rfind(self._end) + len(self._end)] if self._end in text else text

    def _context(
        self, episode: Episode, index: int, hidden: int, tokens: list[int], seen: list[Message], pieces: list[list[int]]
    ) -> list[int]:
        """The context had turn `index` got `seen`, with `pieces` in place of each `CONTENT`. Turn -1 got the prompt."""
        if index < 0:
            return self._splice(self._render(seen, episode.tools), pieces)
        if (turn := episode.turns[index]).history is not None:
            return self._splice(self._render(turn.history + seen, turn.tools), pieces)
        if not episode.rerendered:
            return tokens + self.following(episode.shown(index, hidden=index), turn.action, seen, pieces)
        before = episode.shown(index, hidden)
        return self._splice(self._render([*before.messages, turn.message, *seen], before.tools), pieces)

    def _fitted(self, new: Message, old: Message) -> list[int]:
        ids, length = self.encode(new["content"]), len(self.encode(old["content"]))
        if names_in([old]):  # With what the template puts around each.
            whole, bare = (self._render([own | QUESTION[0]], []) for own in (old, {}))
            length += len(self.encode(whole)) - len(self.encode(bare))
        return (ids + ids[-1:] * length)[:length]

    def _splice(self, text: str, pieces: Sequence[list[int]]) -> list[int]:
        first, *rest = text.rsplit(CONTENT, len(pieces))
        return self.encode(first) + [
            i for piece, after in zip(pieces, rest, strict=True) for i in piece + self.encode(after)
        ]

    def _render(self, messages: list[Message], tools: list[dict[str, Any]], prompt: bool = True) -> str:
        return self._rendered(json.dumps([messages, tools, prompt]))

    def _tokenize(self, text: str) -> tuple[int, ...]:
        text, names = self.sight.spelled(text) if self.sight else (text, [])
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tuple(self.sight.marked(ids, names) if self.sight else ids)

    def _apply_template(self, arguments: str) -> str:
        given, tools, prompt = json.loads(self.sight.defused(arguments) if self.sight else arguments)
        require(self.sight or not names_in(given), CANNOT_SEE)
        messages = [for_template(self.sight.with_parts(message) if self.sight else message) for message in given]
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=prompt, tokenize=False, **self._arguments
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses these messages: {error}") from error
        return self.sight.named(text, given) if self.sight else text


def _with_cue(messages: list[Message], cue: str) -> list[Message]:
    """Some templates refuse two messages of the user in a row."""
    if not cue:
        return messages
    if messages and messages[-1]["role"] == "user":
        return [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}\n\n{cue}"}]
    return [*messages, {"role": "user", "content": cue}]


def set_context(turn: Turn, context: list[int], previous: list[int]) -> None:
    """Stores a turn's context as its difference from the previous turn's context and action."""
    turn.kept = shared_length(context, previous)
    turn.suffix = context[turn.kept :]
