"""The chat templates of real models, from installed packages, over a tiny tokenizer that has their control tokens."""

import functools
import re
from importlib.metadata import distribution

from counterturn.envs import Episode, Turn
from counterturn.learner.chat.renderer import Chat, set_context
from counterturn.learner.model.scratch import fit_tokenizer

from support.models import CORPUS

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
"""Qwen's tokenizers add these without flagging them as special."""
SPECIAL = re.compile(
    r'<[|\uff5c][\w\u2581"]+[|\uff5c]>|<\|\w+>|<\w+\|>|\uff5cDSML\uff5c|\[/?[A-Z_]{4,}\]|</?assistant>'
    r"|<\w+_of_turn>|<(?:start|end)_function_\w+>|<escape>|</?arg_\w+>"
)
FAMILIES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "mistral", "mistral_v2"]
FAMILIES += ["mistral_medium_3_5", "smollm2", "deepseek_r1_distill", "gemma3", "phi3", "gptoss"]


def chat_with(template, positions=None, response_template=None, **arguments):
    """Makes a `Chat` whose tokenizer has the control tokens that the template spells."""
    tokenizer = fit_tokenizer(CORPUS, 320)
    tokenizer.add_special_tokens(
        {"extra_special_tokens": sorted(set(SPECIAL.findall(str(template)))), "bos_token": "<s>"}
    )
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template, tokenizer.response_template = template, response_template
    return Chat(tokenizer, arguments, positions=positions)


def real_template(name):
    """Returns the template that TRL calls `name`. `tekken_v3` and the like are those that Mistral's library writes."""
    if name.startswith("tekken_"):
        from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
        from mistral_common.tokens.tokenizers.base import TokenizerVersion

        version = TokenizerVersion(name.removeprefix("tekken_"))
        return generate_chat_template(False, version, False, False, False, None, False, True, None, None, None)
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@functools.cache
def real_chat(name, **arguments):
    """Makes a `Chat` with a real template."""
    return chat_with(real_template(name), **arguments)


def played(chat, prompt, turns, tools=(), rerender=False):
    """Plays pairs of sampled ids and an observation as a worker does. Returns the episode and its next context."""
    episode = Episode(prompt=prompt, tools=list(tools), rerendered=rerender or not chat.appends(list(tools)))
    tokens = []
    for number, (action, observation) in enumerate(turns):
        context = chat.next_context(episode, tokens)
        message = chat.message(action, episode.tools, number, context)
        turn = Turn(message=message, action=action, observation=observation)
        set_context(turn, context, tokens)
        episode.turns.append(turn)
        tokens = context + action
    return episode, chat.next_context(episode, tokens)


def sampled(chat, message):
    """Returns the ids with which a policy says a message."""
    return chat.action(message, Episode(prompt=[]))
