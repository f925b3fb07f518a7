"""Turns messages into token ids through the model's own chat template. Sampled ids are never encoded again."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError
from transformers import GenerationConfig

from counterturn.credit.protocol import Probe
from counterturn.envs.episode import Episode, Group, Turn
from counterturn.envs.errors import InputError, RunError, require
from counterturn.envs.protocol import Message
from counterturn.learner.models import ModelOptions, load_tokenizer
from counterturn.learner.tree import Text, shared_length

# These stand in for content, to find where a template puts it.
ACTION, CONTENT = "\U0010fffcaction-5e1f", "\U0010fffccontent-5e1f"
ASSISTANT = {"role": "assistant", "content": ACTION}


class Chat:
    def __init__(self, tokenizer: Any, template: dict[str, Any] | None = None, stops: Sequence[int] = ()) -> None:
        self.tokenizer, self._arguments = tokenizer, template or {}
        question = [{"role": "user", "content": "?"}]
        before, found, after = self._render([*question, ASSISTANT], [], prompt=False).partition(ACTION)
        require(found, "The model's chat template leaves out the assistant's messages.")
        lead = before.removeprefix(self._render(question, []))
        self._lead = lead if lead.isspace() else ""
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
        return cls(tokenizer, model.template, [stops] if isinstance(stops, int) else stops or ())

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def message(self, action: list[int]) -> Message:
        """A sampled action as the environment reads it."""
        ids = action[:-1] if action[-1] in self.stops else action
        return {"role": "assistant", "content": self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)}

    def next_context(self, episode: Episode, tokens: list[int]) -> list[int]:
        """What the policy sees next, given the context and action of the episode's last turn."""
        if not episode.turns:
            return self.encode(self._render(episode.prompt, episode.tools))
        return self._context(episode, len(episode.turns) - 1, tokens, episode.turns[-1].observation, [])

    def probes(self, group: Group, probes: Sequence[Probe]) -> Iterator[Text]:
        """Each probe's edited history, rendered as the sampler would have seen it, then the ids to score."""
        contexts = {index: list(group.episodes[index].contexts()) for index in {probe.episode for probe in probes}}
        for probe in probes:
            episode = group.episodes[probe.episode]
            if not 0 <= probe.turn < len(episode.turns) - (probe.text is None):
                raise RunError(
                    f"{probe} asks about a turn that an episode of {len(episode.turns)} turns does not have."
                )
            turn = episode.turns[probe.turn]
            observation, pieces = probe.edited(turn.observation), []
            if probe.same_length:
                pieces = [self._fitted(new, old) for new, old in zip(observation, turn.observation, strict=True)]
                observation = [message | {"content": CONTENT} for message in observation]
            tokens = contexts[probe.episode][probe.turn] + turn.action
            context = self._context(episode, probe.turn, tokens, observation, pieces)
            scored = episode.turns[probe.turn + 1].action if probe.text is None else self.encode(probe.text)
            yield Text.of(context, scored)

    def tokenize(self, episode: Episode, limit: int | None = None) -> None:
        """Gives ids to the turns of an episode that no sampler wrote, such as a transcript."""
        tokens: list[int] = []
        episode.rerendered = True
        for index, turn in enumerate(episode.turns):
            history = episode.messages(index)
            prompt = self._render(history, episode.tools)
            text = self._action_text(turn.message, history, episode.tools)
            context, both = self.encode(prompt), self.encode(prompt + text)
            # Encoded in place, an action gets no space that a tokenizer puts at the start of a text.
            turn.action = both[len(context) :] if both[: len(context)] == context else self.encode(text)
            set_context(turn, context, tokens)
            tokens = context + turn.action
            require(
                limit is None or len(tokens) <= limit,
                f"Turn {index + 1} ends at token {len(tokens)}, and the model has {limit} positions.",
            )

    def _action_text(self, message: Message, history: list[Message], tools: list[dict[str, Any]]) -> str:
        if not message.get("tool_calls"):
            return f"{self._lead}{message['content']}{self._closing}"
        whole = self._render([*history, message], tools, prompt=False)
        plain = self._render([*history, ASSISTANT], tools, prompt=False)
        text = whole[shared_length([*whole], [*plain]) :]
        text = text[: text.rfind(self._end) + len(self._end)] if self._end in text else text
        require(
            text.strip() != f"{message['content']}{self._closing}".strip(),
            "The model's chat template leaves out tool calls. Use a model that was made to call tools.",
        )
        return self._lead + text

    def _context(
        self, episode: Episode, index: int, tokens: list[int], observation: list[Message], pieces: list[list[int]]
    ) -> list[int]:
        """The context after turn `index` had it got `observation`, with `pieces` in place of each `CONTENT`."""
        turn = episode.turns[index]
        if episode.rerendered:
            history = [*episode.messages(index), turn.message, *observation]
            return self._splice(self._render(history, episode.tools), pieces)
        text = self._render([*episode.prompt, ASSISTANT, *observation], episode.tools)
        ids = self._splice(text.split(ACTION, 1)[1], pieces)
        if turn.action[-1] in self.stops:  # Otherwise the reply was cut, and the template's own closing stays.
            ids = ids[len(self.encode(self._closing)) :] if self._end else ids
        return tokens + ids

    def _fitted(self, new: Message, old: Message) -> list[int]:
        ids, length = self.encode(new["content"]), len(self.encode(old["content"]))
        return (ids + ids[-1:] * length)[:length]

    def _splice(self, text: str, pieces: list[list[int]]) -> list[int]:
        first, *rest = text.rsplit(CONTENT, len(pieces))
        return self.encode(first) + [
            i for piece, after in zip(pieces, rest, strict=True) for i in piece + self.encode(after)
        ]

    def _render(self, messages: list[Message], tools: list[dict[str, Any]], prompt: bool = True) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=prompt, tokenize=False, **self._arguments
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses these messages: {error}") from error
        return text


def set_context(turn: Turn, context: list[int], previous: list[int]) -> None:
    """Stores a turn's context as its difference from the previous turn's context and action."""
    turn.kept = shared_length(context, previous)
    turn.suffix = context[turn.kept :]
