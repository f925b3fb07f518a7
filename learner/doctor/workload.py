"""Makes the random models and tokens that the checks run on, and computes their reference results on the CPU."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from counterturn.learner.model.scratch import fit_tokenizer
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.tree.prefix_tree import TokenSequence

VOCABULARY = 512
SMALL_WIDTH = 128
MODEL_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.1}
"""For the relative error of a small model's log-probabilities or gradient. A wrong kernel gives about 1."""


def compute_dtype(device: str) -> torch.dtype:
    """Returns the type that a run computes in on this device, unless its recipe says otherwise."""
    return ModelOptions().compute_dtype(device)


def random_model(width: int = SMALL_WIDTH, layers: int = 2, seed: int = 0) -> str:
    """Returns the folder of a random Qwen3 with a tokenizer, which lasts as long as this process."""
    return _written_model(width, layers, seed).name


@functools.cache
def _written_model(width: int, layers: int, seed: int) -> tempfile.TemporaryDirectory[str]:
    transformers.logging.disable_progress_bar()
    tokenizer = fit_tokenizer(["Yes. No."], VOCABULARY)
    head_size = min(128, width // 2)  # Every attention kernel of torch and vLLM takes 64 and 128.
    config = AutoConfig.for_model(
        "qwen3",
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // head_size,
        num_key_value_heads=width // head_size // 2,
        head_dim=head_size,
        max_position_embeddings=1024,
        initializer_range=width**-0.5,  # Logits then spread by about 1, so that wrong weights show in them.
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    folder = tempfile.TemporaryDirectory()
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(torch.bfloat16).save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    return folder


def random_sequences(seed: int, prompt: int = 100, reply: int = 30) -> list[TokenSequence]:
    """Returns four sequences that share a prompt, and in pairs the first half of their scored tokens."""
    generator = np.random.default_rng(seed)

    def tokens(count: int) -> list[int]:
        return list(generator.integers(VOCABULARY, size=count))

    context = tokens(prompt)
    return [TokenSequence.of(context, first + tokens(reply)) for first in [tokens(reply), tokens(reply)] * 2]


def reference_model(path: str) -> Any:
    """Loads a model as plain transformers runs it, in float32 on the CPU, so that no fault of a GPU reaches it."""
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def reference_logprobs(model: Any, sequences: Sequence[TokenSequence]) -> Tensor:
    """Returns the log-probabilities [scored tokens] of all the sequences, each from a forward pass of its own."""
    found = []
    for sequence in sequences:
        ids, scored = torch.from_numpy(sequence.ids), torch.from_numpy(sequence.scored)
        logits = model(ids[None, :-1], use_cache=False).logits[0, scored - 1]
        found.append(logits.log_softmax(-1).gather(1, ids[scored, None])[:, 0])
    return torch.cat(found)


def relative_error(found: Iterable[Tensor], exact: Iterable[Tensor]) -> float:
    """Returns the largest relative error, in the Euclidean norm, among pairs of tensors on any devices."""
    pairs = zip(found, exact, strict=True)
    errors = [
        (ours.detach().cpu().double() - theirs.detach()).norm() / theirs.detach().norm() for ours, theirs in pairs
    ]
    return torch.stack(errors).max().item()


def seconds_per_call(function: Callable[[], object], device: str, calls: int) -> float:
    """Returns the mean time of a function that computes on the device, after a first call that does not count."""
    synchronize = torch.get_device_module(device).synchronize
    function()
    synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return (time.perf_counter() - began) / calls
