"""Grammars for tests: simple ones over token ids, and a random sampler that keeps to any."""

import random

import numpy as np

RANGES = [(70, 72), (65, 200), (3, 90), None]
"""Each holds the tokens of `random_group`'s actions. None stands for no grammar."""


def range_grammar(first, last, stop):
    return f"start: <[{first}-{last}]>* <[{stop}]>"


def with_grammars(group, chat):
    """Gives each turn of a `random_group` a grammar or none, so that shared prefixes differ in their masks."""
    rng = random.Random(group.id)
    for turn in (turn for episode in group.episodes for turn in episode.turns):
        turn.info["range"] = tokens = rng.choice(RANGES)
        turn.grammar = range_grammar(*tokens, chat.stops[0]) if tokens else ""
    return group


def random_reply(chat, grammar, seed):
    """Returns the ids of a whole reply. It leans toward tokens that close things, so that it soon ends."""
    rng = np.random.default_rng(seed)
    size = len(chat.tokenizer)
    weights = np.ones(size)
    weights[list(chat.tokenizer.added_tokens_decoder)] = 40
    weights[[chat.encode(character)[-1] for character in '"]},']] = 60
    matcher, ids = chat.grammars.matchers.start(grammar), []
    while not ids or ids[-1] not in chat.stops:
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=size, bitorder="little")
        ids.append(int(rng.choice(size, p=weights * bits / (weights * bits).sum())))
        assert matcher.consume_token(ids[-1]), matcher.get_error()
        assert len(ids) < 5000, chat.tokenizer.decode(ids)
    assert not matcher.is_error(), matcher.get_error()
    return ids


def accepts(chat, grammar, text):
    """Says whether a text, with its control tokens, is a whole reply under the grammar."""
    matcher = chat.grammars.matchers.start(grammar)
    return matcher.consume_tokens(chat.encode(text)) and matcher.is_accepting()
