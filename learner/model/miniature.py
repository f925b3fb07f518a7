"""Shrinks a model's configuration until a random model of it runs in milliseconds, with the same kinds of layer.

Every large number is made small, whether or not its key is known here. So no window, chunk or other threshold is
longer than `LARGEST`, and a sequence that is a little longer shows everything that the real model does at any length.
"""

import re
from typing import Any

import torch

from counterturn.learner.model.backbone import decoder_layers
from counterturn.learner.model.families import auto_class

VOCABULARY = 128
POSITIONS = 256
LARGEST = 32
"""A number up to this is kept, unless one of the `SIZES` names it."""
SMALL = 16
"""What a larger number becomes."""
HEADS = 4
WIDTH = HEADS * SMALL
SOFT_CAP = 2.0
"""A cap that is low enough to change a small model's scores."""
STRONG_LAYERS = 4
"""The layers after these get weights of half the size, since a deep random model would amplify rounding."""

IRRELEVANT = ("_name_or_path", "architectures", "dtype", "output_attentions", "transformers_version")
KEPT = re.compile(r".*(layers?|layer_(ids|indices|\w+_index)|_idxs|_pattern|num_blocks|attention_types|id2label)|depth")
"""The keys that count or name layers. The depth stays, since it decides which kinds of layer there are."""
SIZES = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length": POSITIONS,
    r"hidden_size|n_embd|d_model|emb_dim|embed(ding)?_(dim|size)|word_embed_proj_dim|lru_width": WIDTH,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r"qk_head_dim": 2 * SMALL,
    r"(\w+_)?head_?dim|(mamba_)?d_head|kv_channels": SMALL,
    r"rotary_dim": SMALL // 2,
    r"linear_num_key_heads": HEADS // 2,
    r"(\w+_)?(attention|n|num|value)_heads(_per_layer)?|n_head": HEADS,
    r"(\w+_)?(num|n)_(local_|routed_)?experts": 4,
    r"(mamba_)?n_?groups?|topk_group|num_expert_group": 1,
}
"""The sizes that must fit each other, by a pattern of their keys. The first pattern that matches applies."""
KEY_HEADS = re.compile(r"\w*(key_value|kv|kv_n)_heads|num_query_groups")
CHOSEN_EXPERTS = re.compile(r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts")


def shrunken(config: Any) -> dict[str, Any]:
    """Returns the settings of a small configuration of the same class, for `type(config).from_dict`."""
    return _section(config.to_dict())


def _section(settings: dict[str, Any]) -> dict[str, Any]:
    small = {key: _value(key, value, settings) for key, value in settings.items() if key not in IRRELEVANT}
    if "expand" in small and "num_heads" in small:  # Mamba-2's heads fill its expanded width.
        small["num_heads"] *= small["expand"]
    # These have an entry, or a share, for each pair of rotated channels.
    pairs = int(SMALL * (settings.get("partial_rotary_factor") or 1)) // 2
    for key in small.keys() & {"short_factor", "long_factor"}:
        small[key] = [settings[key][index * len(settings[key]) // pairs] for index in range(pairs)]
    if sections := len(small.get("mrope_section") or ()):
        small["mrope_section"] = [(pairs + index) // sections for index in reversed(range(sections))]
    return small


def _value(key: str, value: Any, settings: dict[str, Any]) -> Any:
    """Returns the small counterpart of one of the `settings`."""
    if not isinstance(key, str):  # Settings for each layer may be keyed by its number.
        key = ""
    if KEPT.fullmatch(key) and "per_layer" not in key:
        return value
    if isinstance(value, dict):
        return _section(value)
    if isinstance(value, list | tuple):
        return [_value(key, item, settings) for item in value]
    if isinstance(value, float) and value and re.search("soft_?cap", key):
        return SOFT_CAP
    if type(value) is not int or value <= 0:
        return value
    if re.search("token_(id|index)", key):
        return value if value < 4 else VOCABULARY - 1 - value % 8
    if KEY_HEADS.fullmatch(key):
        return HEADS if value == settings.get("num_attention_heads") else min(value, HEADS // 2)
    if CHOSEN_EXPERTS.fullmatch(key):
        return min(value, 2)
    sizes = (size for pattern, size in SIZES.items() if re.fullmatch(pattern, key))
    return next(sizes, value if value <= LARGEST else SMALL)


def random_model(config: Any, seed: int, **arguments: Any) -> Any:
    """Builds a float32 model in which every weight matters, and leaves the global random generators as they were.

    The usual initialisation would hide errors: it makes attention nearly uniform, and sets biases and gates to zero.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = auto_class(config).from_config(config, dtype=torch.float32, **arguments)
        torch.default_generator.manual_seed(seed)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # A slow decay, so that a recurrent state from the wrong place shows.
                weight.uniform_(-4, 0)
            elif weight.dim() > 1:
                weight.normal_(std=WIDTH**-0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
        for weight in torch.nn.ModuleList(decoder_layers(model)[STRONG_LAYERS:]).parameters():
            weight.mul_(0.5)
    return model.eval()
