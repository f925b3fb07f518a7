"""Decides whether a model takes the prefix tree, by comparing the tree with its plain forward pass.

The comparison runs a `miniature` of the model, with fixed seeds, in float32 on the CPU. So it needs no weights, and
every process that makes it comes to the same decision.
"""

import inspect
import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from counterturn.envs.core.errors import InputError
from counterturn.learner.model.backbone import decoder_layers, tree_scores
from counterturn.learner.model.delta_net import follow_layouts
from counterturn.learner.model.experts import use_grouped_products
from counterturn.learner.model.families import rotary_switch
from counterturn.learner.model.flat import Continuation, calls_for, flat_scores
from counterturn.learner.model.last_layer import skip_unread_tokens
from counterturn.learner.model.miniature import LARGEST, VOCABULARY, random_model, shrunken
from counterturn.learner.tree.layout import IMPLEMENTATION, UnsupportedAttention
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

TOLERANCE = 1e-4
"""The largest gap that is rounding, as a share of the spread of the log-probabilities.

Rounding gives about 1e-5 at most, and one convolution that leaks across branches in the last of 32 layers 2e-3.
"""
SEEDS = (0, 1, 2)
"""A gap counts only if each of these models shows it, since rounding can tip a router's near tie in one of them."""
EXACT = "a small copy of it gives the same log-probabilities on a prefix tree as in its plain forward pass"


@dataclass(frozen=True, kw_only=True)
class ForwardPath:
    """How the learner and the embedded engine run a model."""

    tree: bool
    """Whether shared prefixes are computed once. Otherwise the model takes the flat path, one sequence at a time."""
    reason: str
    attention: str
    """The language model's `attn_implementation`."""
    skips_unread: bool = False
    """Whether the tree is exact with `skip_unread_tokens` too."""
    grouped: bool = True
    """Whether any experts run as grouped products, and not by the model's own code."""
    cached: bool = False
    """Whether the flat path may sample with the model's own cache."""

    def arguments(self, config: Any) -> dict[str, Any]:
        """Returns the arguments with which transformers builds a model of this configuration for this path."""
        return _attending(config, self.attention)


def _attending(config: Any, attention: str) -> dict[str, Any]:
    """Experts run by the model's own loop, since transformers' grouped products take only some widths."""
    chosen = {"text_config": attention} if "text_config" in config.sub_configs else attention
    return {"attn_implementation": chosen, "experts_implementation": "eager"}


def choose_path(config: Any) -> ForwardPath:
    """Returns the fastest exact path for a `loaded_config`. It raises `InputError` if the model is not causal."""
    kind: Any = type(config)
    return _choose(kind, json.dumps(shrunken(config), sort_keys=True))


@cache
def _choose(kind: Any, settings: str) -> ForwardPath:
    # A new thread has none of the caller's modes of torch, such as the meta device, fake tensors or autocast.
    with _quietly(), ExitStack() as undo, ThreadPoolExecutor(1) as thread:
        miniatures = [_Miniature(kind, settings, seed, undo) for seed in SEEDS]
        return thread.submit(torch.no_grad()(_compare), miniatures).result()


def _use_reference_kernels(model: Any, undo: ExitStack) -> None:
    """Until `undo` closes, makes the model's code call its functions in torch, and not the kernels that wrap them.

    transformers takes those of flash-linear-attention, causal-conv1d or mamba-ssm if it finds them, even on a CPU.
    """
    for file in {type(module).__module__ for module in model.modules()}:
        code = sys.modules[file]
        for name, value in list(vars(code).items()) if file.startswith("transformers.models.") else ():
            wrapper = value.forward if isinstance(value, torch.nn.Module) else value
            if inspect.isroutine(wrapper) and hasattr(wrapper, "__wrapped__") and wrapper.__module__ == file:
                undo.callback(setattr, code, name, value)
                setattr(code, name, inspect.unwrap(wrapper))


@contextmanager
def _quietly() -> Iterator[None]:
    """Holds back warnings, which would be about the miniature and not about the user's model."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _compare(miniatures: list["_Miniature"]) -> ForwardPath:
    def fault(gap: Callable[[_Miniature], float]) -> str | None:
        """Returns how one way of running the model departs from its plain forward pass, or None if it does not."""
        try:
            if any(gap(miniature) <= TOLERANCE for miniature in miniatures):
                return None
        except UnsupportedAttention as error:
            return str(error).rstrip(".")
        except Exception as error:  # A model's code can fail in any way on what it was not written for.
            first_line = str(error).strip().partition("\n")[0]
            return f"it raises {type(error).__name__}: {first_line[:120]}"
        return "its log-probabilities differ from those of its plain forward pass"

    if not fault(partial(_Miniature.tree_gap, skipping=True)):
        return ForwardPath(tree=True, reason=EXACT, attention=IMPLEMENTATION, skips_unread=True)
    if not (obstacle := fault(partial(_Miniature.tree_gap, skipping=False))):
        return ForwardPath(tree=True, reason=EXACT, attention=IMPLEMENTATION)

    if failure := fault(lambda miniature: 0 * float(miniature.expected.sum())):
        reason = f"a small copy of it could not be tried: {failure}"
        return ForwardPath(tree=False, reason=reason, attention="eager", grouped=False)
    if fault(_Miniature.future_gap):
        raise InputError("it is not a causal decoder, since what it predicts depends on later tokens")
    if rotary_switch(miniatures[0].plain.config.get_text_config(decoder=True)):
        obstacle = "LongRoPE rotates each sequence according to its length"
    attention = "eager" if fault(partial(_Miniature.flat_gap, attention="sdpa", grouped=False)) else "sdpa"
    return ForwardPath(
        tree=False,
        reason=f"the prefix tree is not exact: {obstacle}",
        attention=attention,
        grouped=not fault(partial(_Miniature.flat_gap, attention=attention, grouped=True)),
        cached=not fault(partial(_Miniature.cache_gap, attention=attention)),
    )


class _Miniature:
    """One random small model, and sequences that branch before and after the end of any window that it has."""

    def __init__(self, kind: Any, settings: str, seed: int, undo: ExitStack) -> None:
        self._undo = undo
        self._kind = kind
        self._settings = settings
        self._seed = seed
        generator = np.random.default_rng(seed)
        stem = generator.integers(8, VOCABULARY - 8, LARGEST + 8).tolist()

        def branch(shared: int, added: int, scored: int) -> TokenSequence:
            ids = stem[:shared] + generator.integers(8, VOCABULARY - 8, added).tolist()
            return TokenSequence.of(ids[:-scored], ids[-scored:])

        self._trained = [branch(len(stem), 0, 6), branch(20, LARGEST - 12, 24), branch(3, 6, 7)]
        self._probes = [branch(LARGEST + 2, 5, 7)]
        self._sequences = self._trained + self._probes

    def _model(self, attention: str) -> Any:
        config = self._kind.from_dict(json.loads(self._settings))
        model = random_model(config, self._seed, **_attending(config, attention))
        _use_reference_kernels(model, self._undo)
        return model

    @cached_property
    def plain(self) -> Any:
        """The reference. Its attention is eager, since transformers' others leave out what they cannot do."""
        return self._model("eager")

    def _plain_logprobs(self, ids: Any) -> Tensor:
        """Returns the next token's log-probabilities [tokens, vocabulary] after each of the tokens `ids`."""
        logprobs: Tensor = self.plain(input_ids=torch.tensor(ids)[None], use_cache=False).logits[0].log_softmax(1)
        return logprobs

    @cached_property
    def expected(self) -> Tensor:
        """The log-probabilities [scored tokens] of all the sequences, from the plain forward pass."""
        calls = calls_for(self.plain, self._sequences)
        return torch.cat([self._plain_logprobs(ids[:-1])[scored - 1, ids[scored]] for _, ids, scored, _ in calls])

    def _gap(self, found: Tensor, expected: Tensor) -> float:
        return float((found - expected).abs().max() / self.expected.std())

    def tree_gap(self, skipping: bool) -> float:
        """Runs the learner's two passes over the tree, with its tiled LM head."""
        model = self._model(IMPLEMENTATION)
        use_grouped_products(model)
        follow_layouts(model)
        if skipping:
            skip_unread_tokens(decoder_layers(model)[-1])
        train_pass = TrainPass(self._trained, self._probes)
        passes = [train_pass, train_pass.take_probes()]
        found = [tree_scores(model, layout, torch.float32).logprobs for layout in passes if layout]
        return self._gap(torch.cat(found), self.expected)

    def future_gap(self) -> float:
        """Changes the end of a short sequence, and looks at its start."""
        return self._gap(*(self._plain_logprobs([9, 10, 11, *end])[:3] for end in ([12, 13, 14], [15, 16, 17])))

    def flat_gap(self, attention: str, grouped: bool) -> float:
        """Runs the learner's flat path."""
        model = self._model(attention)
        if grouped:
            use_grouped_products(model)
        return self._gap(flat_scores(model, calls_for(model, self._sequences), torch.float32).logprobs, self.expected)

    def cache_gap(self, attention: str) -> float:
        """Samples the flat way with the model's own cache, after a long prompt and after a short one."""
        model = self._model(attention)
        found, expected = [], self.expected.split_with_sizes([len(sequence.scored) for sequence in self._sequences])
        for sequence in self._trained[::2]:
            continuation = Continuation(model, cached=True)
            pieces = np.split(sequence.ids[:-1], sequence.scored[:-1])
            logits = torch.cat([continuation.feed(piece.tolist()) for piece in pieces])
            found.append(logits.log_softmax(1)[range(len(logits)), sequence.ids[sequence.scored]])
        return self._gap(torch.cat(found), torch.cat(expected[: len(self._trained) : 2]))
