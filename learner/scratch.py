"""Makes a small untrained Llama, with a byte-level BPE tokenizer that is fitted to some conversations."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from counterturn.envs.errors import require

WORD = r" ?\w+| ?[^\s\w]+|\s"
END = "<|end|>"
SPECIAL_TOKENS = [END, "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class ScratchOptions:
    layers: int = 4
    width: int = 128
    heads: int = 4
    vocabulary: int = 1024
    """At most; a small corpus needs fewer."""
    context: int = 4096

    def __post_init__(self) -> None:
        require(min(self.layers, self.width, self.heads, self.context) >= 1, "sft.scratch sizes must be at least 1.")
        require(self.width % (2 * self.heads) == 0, "sft.scratch.width must be a multiple of twice the heads.")


def fit_tokenizer(texts: Iterable[str], vocabulary: int) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        # A name such as P3 stays one word, which a small model copies more easily than two.
        [
            pre_tokenizers.Split(Regex(WORD), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=END, chat_template=TEMPLATE)


def write_untrained(folder: Path, options: ScratchOptions, texts: Iterable[str], seed: int) -> None:
    tokenizer = fit_tokenizer(texts, options.vocabulary)
    config = LlamaConfig.from_dict(
        {
            "vocab_size": len(tokenizer),
            "hidden_size": options.width,
            "intermediate_size": 3 * options.width,
            "num_hidden_layers": options.layers,
            "num_attention_heads": options.heads,
            "max_position_embeddings": options.context,
            "initializer_range": 0.5 * options.width**-0.5,
            "tie_word_embeddings": True,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
        }
    )
    torch.manual_seed(seed)
    model = LlamaForCausalLM(config)
    _start_matching(model, options.heads // 2 * options.width // options.heads)
    save_file({name: weight.detach() for name, weight in model.named_parameters()}, folder / "model.safetensors")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def _start_matching(model: Any, rows: int) -> None:
    """Gives some heads equal query and key weights, so that from the start a word attends to where it stood before.

    Looking something up in the prompt needs such a head, and from random weights one forms only after a long plateau.
    """
    for layer in model.model.layers:
        queries, keys = layer.self_attn.q_proj.weight, layer.self_attn.k_proj.weight
        keys[:rows] = queries[:rows].mul_(2)
