"""Reads replies that are a series of messages, whose headers say whether each is reasoning, speech or a call."""

import re
from dataclasses import dataclass

from counterturn.learner.chat.template import with_reasoning
from counterturn.learner.control_tokens import THINK


@dataclass(frozen=True)
class Channels:
    """The headers with which one family of models divides a reply."""

    tokens: tuple[str, ...]
    """The control tokens of the headers. A chat template that spells them all has this format."""
    header: str
    """It matches a header with the end of the message before it, or the end of the last message."""
    reasoning: str
    """It is found in the header of reasoning."""
    call: str = "(?!)"
    """It is found in the header of a call, unless the call's own markup is in the body."""
    call_header: str = ""
    """The one form to which such a header is brought, as a replacement for `call`."""

    def inline(self, text: str) -> str:
        """Rewrites a reply as its reasoning in `<think>` tags, then its speech and its calls."""
        first, *rest = re.split(f"({self.header})", text)
        thoughts, said = [], [first]
        finished = False
        for header, body in zip(rest[::2], rest[1::2], strict=True):
            call = re.search(self.call, header)
            finished = bool(call) or not re.search(self.reasoning, header)
            if finished:
                said.append(call.expand(self.call_header) + body if call else body)
            else:
                thoughts.append(body)
        reasoning, speech = "\n\n".join(thoughts), "\n\n".join(filter(None, said))
        if not thoughts:
            return speech
        return with_reasoning(reasoning, speech) if finished or speech else f"{THINK}\n{reasoning}"


FORMATS = (
    Channels(  # gpt-oss's Harmony. The recipient may stand before the channel or after it, and so may be anywhere here.
        tokens=("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
        header=r"(?:\A|(?:<\|end\|>)?<\|start\|>assistant|<\|end\|>|(?=<\|channel\|>))(?: ?to=[^<]{1,200})?"
        r"(?:<\|(?:channel|constrain)\|>[^<]{0,200}){1,4}(?:<\|message\|>|\Z)|<\|end\|>(?:<\|start\|>\w*)?\Z",
        reasoning=r"<\|channel\|>\s*analysis",
        call=r"\bto=(?:functions\.)?([^\s<]+)",
        call_header=r"<|channel|>commentary to=functions.\1<|message|>",
    ),
    Channels(  # Muse.
        tokens=("<|start|>", "<|message|>", "<|eom|>"),
        header=r"(?:\A|<\|eom\|><\|start\|>assistant)(?: ?to=[^\s<]+)?<\|message\|>|<\|eom\|>\Z",
        reasoning="to=self<",
    ),
    Channels(  # Inkling.
        tokens=("<|message_model|>", "<|content_thinking|>", "<|content_text|>", "<|end_message|>"),
        header=r"(?:\A|<\|end_message\|><\|message_model\|>)[^\s<]*<\|content_\w+\|>|<\|end_message\|>\Z",
        reasoning="content_thinking",
        call=r"<\|content_invoke_tool_json\|>",
        call_header=r"\g<0>",
    ),
)


def channels_of(source: str) -> Channels | None:
    """Returns the format of a chat template's replies, or None if they have no channels."""
    return next((channels for channels in FORMATS if all(token in source for token in channels.tokens)), None)
