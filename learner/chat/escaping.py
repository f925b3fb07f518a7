"""Decides which control tokens in an assistant's text are real, and escapes those that it only spells."""

import itertools
from collections.abc import Sequence

from counterturn.envs.core.episode import Turn
from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.calls import CLOSE, OPEN
from counterturn.learner.chat.replies import Replies
from counterturn.learner.chat.template import ChatTemplate
from counterturn.learner.control_tokens import THINK, THOUGHT


class ReplyEscaper:
    """Escapes the policy's replies, which `ChatTemplate` leaves alone, by the ids that were sampled for them."""

    def __init__(self, template: ChatTemplate, replies: Replies, stops: Sequence[int], placeholder: str) -> None:
        """`stops` are the ids that end an action, and `placeholder` is an image's, or "" without images."""
        self._controls = template.controls
        self._decode = template.decode
        self._replies = replies
        self._stops = stops
        self._placeholder = placeholder
        self.reply_tags = {THINK, THOUGHT, OPEN, CLOSE} | {
            added.content
            for added in template.tokenizer.added_tokens_decoder.values()
            if not (added.special or added.content in template.source or added.content.startswith(("<|", "<\uff5c")))
        }
        """The control tokens that belong inside a reply, such as an `<answer>` that a user added to the tokenizer."""

    def text_of(self, action: list[int]) -> str:
        """Decodes an action, in which a token that structures a reply counts only where it was sampled as one."""
        text = self._decode(action)
        for name in self._replies.delimiters:
            text = self._escape_spelled(name, text, action)
        return text

    def escaped(self, message: Message, turn: Turn | None) -> Message:
        """Escapes an assistant's content, except for the tags of a reply and the tokens that its turn sampled."""
        content = message["content"]
        keep = {THINK, THOUGHT} - self._controls.ids.keys()
        action = turn.action[turn.guidance_tokens :] if turn else []
        action = action[:-1] if action and action[-1] in self._stops else action
        for name in self._controls.spelled_in(content) - keep - {*self._replies.dividers}:
            sampled = action.count(self._controls.ids[name])
            # Counting settles the usual case, of the reasoning's own tags, without decoding every earlier turn.
            added = self._replies.converts_reasoning or name in self._replies.opened
            counted = name in (THINK, THOUGHT) and content.count(name) <= sampled + added
            if counted or ((sampled or name in self.reply_tags) and self._decode(action).count(name) <= sampled):
                keep.add(name)
        if not (turn and turn.logprobs) and _mentions_reasoning_tags(content):
            keep -= {THINK, THOUGHT}
        # The placeholder is always escaped, since only a real image may stand behind it.
        keep.discard(self._placeholder)
        return message | {"content": self._controls.escape(content, keep)}

    def _escape_spelled(self, name: str, text: str, action: list[int]) -> str:
        """Escapes a control token in an action's text wherever the policy spelled it out in ordinary tokens."""
        token = self._controls.ids[name]
        if text.count(name) <= action.count(token):
            return text
        marks = []
        for is_token, run in itertools.groupby(action, token.__eq__):
            marks += [name if is_token else self._controls.escape(name)] * self._decode(list(run)).count(name)
        return "".join(itertools.chain(*itertools.zip_longest(text.split(name), marks, fillvalue="")))


def _mentions_reasoning_tags(content: str) -> bool:
    """Says whether `<think>` first comes after other text. A template would take all that text for reasoning."""
    before, tag, _ = content.partition(THINK)
    return bool(tag and before.strip()) and THOUGHT not in before
