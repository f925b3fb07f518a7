"""Makes a small untrained Llama, with a byte-level BPE tokenizer that is fitted to some conversations."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from counterturn.learner.model.tensor_files import write_tensors
from counterturn.learner.options.model import ScratchOptions

WORD = r" ?\w+| ?[^\s\w]+|\s"
END = "<|end|>"
SPECIAL_TOKENS = [END, "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def fit_tokenizer(texts: Iterable[str], vocabulary: int) -> PreTrainedTokenizerFast:
    """Trains a byte-level BPE tokenizer of at most `vocabulary` tokens on the texts, and gives it a chat template."""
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
    """Writes a Hugging Face folder with a randomly initialised Llama and a tokenizer that is fitted to the texts."""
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
            "attention_bias": True,
            "tie_word_embeddings": True,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
        }
    )
    torch.manual_seed(seed)
    model = LlamaForCausalLM(config)
    for layer in model.model.layers:
        _prepare_look_ups(layer.self_attn, options.heads)
    write_tensors(dict(model.named_parameters()), folder / "model.safetensors")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def _prepare_look_ups(attention: Any, heads: int) -> None:
    """Makes half the heads start by attending to earlier uses of the same word, and the others to the nearest words.

    A look-up in the prompt needs both kinds at once, and from random weights they form only after a long plateau.
    """
    queries, keys = attention.q_proj, attention.k_proj
    matching = heads // 2 * attention.head_dim
    keys.weight[:matching] = queries.weight[:matching].mul_(2)
    # Under rotary embeddings, equal biases give a score that falls with distance. Later heads reach further.
    for reach, bias in enumerate(queries.bias[matching:].view(-1, attention.head_dim)):
        bias[2 * reach : 2 * reach + attention.head_dim // 4] = 2.5
    keys.bias.copy_(queries.bias)
