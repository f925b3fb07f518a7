"""Gives a tokenizer the chat template that `model.chat_template` names, and checks that the two fit."""

import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.data.files import open_text
from counterturn.learner.chat.replies import CALL, Replies
from counterturn.learner.chat.template import ASSISTANT, QUESTION, RESULT, TOOLS, ChatTemplate
from counterturn.learner.model.files import holder_of, is_template_file
from counterturn.learner.model.loading import load_pretrained

MOST_BYTES = 2**20
RESPONSE_KEYS = ("response_template", "response_schema")
"""A tokenizer's settings for parsing replies, which describe its chat template and so are replaced with it."""
MARKER = re.compile(r"<[|\uff5c][^\s<>]+>|<[^\s<>]+\|>|<\w+_of_turn>|</?s>|\[/?[A-Z_]{4,}\]")
"""Matches what model families use as control tokens. Tags such as `<tool_call>` work as ordinary text too."""


def replace_template(tokenizer: Any, source: str) -> None:
    """Gives the tokenizer the template in a Jinja file, or that of another model's folder or Hub name."""
    donor = None
    if is_template_file(source):
        with open_text(Path(source), MOST_BYTES) as file:
            template = file.read()
    else:
        donor = load_pretrained(AutoTokenizer.from_pretrained, holder_of(source, "tokenizer_config.json"))
        template = donor.chat_template
    require(template, "It holds no chat template.")
    tokenizer.chat_template = template
    for key in RESPONSE_KEYS:
        setattr(tokenizer, key, getattr(donor, key, None))


def require_tokens(template: ChatTemplate, replies: Replies, own: object) -> None:
    """Refuses a template that writes control tokens which the tokenizer lacks, or none at the end of a reply.

    `own` is the model's own template. What that spells is allowed, since the model has learned it as ordinary text.
    """
    text = template.render([{"role": "system", "content": "?"}, *QUESTION, ASSISTANT, *QUESTION], [])
    if replies.writes_calls:
        text += template.render([*QUESTION, CALL, RESULT], TOOLS)
    for token in sorted(template.controls.ids, key=len, reverse=True):
        text = text.replace(token, " ")
    if missing := [marker for marker in dict.fromkeys(MARKER.findall(text)) if marker not in str(own)]:
        raise InputError(
            f"It writes {', '.join(missing[:6])}, which the model's tokenizer lacks. "
            f"Choose a template that is made for this tokenizer, whose control tokens are {_listed(template)}."
        )
    require(
        replies.ends,
        "It writes no control token after a reply, so the policy could not end its turn. "
        f"The tokenizer's control tokens are {_listed(template)}.",
    )


def _listed(template: ChatTemplate) -> str:
    names = list(template.controls.ids)
    return ", ".join(names[:8]) + " and others" * (len(names) > 8)
