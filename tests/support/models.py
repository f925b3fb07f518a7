"""Tiny random models."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from counterturn.learner.model.backbone import vision_modules
from counterturn.learner.model.families import auto_class, loaded_config
from counterturn.learner.model.loading import whole_config
from counterturn.learner.model.miniature import random_model, shrunken
from counterturn.learner.model.scratch import fit_tokenizer

CORPUS = ["Is the pet cat? Yes. No. Answer: P1 P2 P3 P4 No information found. hello world"] * 4
RECURRENT = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "initializer_range": 0.08,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]},
}
ARCHITECTURES = {
    "llama": {"architecture": "llama"},
    "qwen2": {"architecture": "qwen2", "tied": False},
    "qwen3": {"architecture": "qwen3"},
    "mistral-window": {"architecture": "mistral", "sliding_window": 7},
    "qwen2-window": {"architecture": "qwen2", "use_sliding_window": True, "sliding_window": 25, "max_window_layers": 1},
    "qwen3.5": {"architecture": "qwen3_5_text"},
}
"""Arguments of `write_model`. Qwen2.5 has the architecture of Qwen2."""
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SHARING = {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
SCALED = {"logits_scaling": 0.5, "attention_multiplier": 0.2}
SIZED = {"head_dim": 16}
DENSE_FIRST = {"first_k_dense_replace": 1, "num_experts_per_tok": 2}
FAMILY_SETTINGS = {
    **dict.fromkeys(["gemma3_text", "cohere2", "olmo3", "exaone4"], WINDOWED),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "granitemoehybrid"], HYBRID),
    **dict.fromkeys(["gemma3n_text", "gemma4_text"], SHARING),
    **dict.fromkeys(["granite", "granitemoe"], SCALED),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "glm4_moe"], DENSE_FIRST),
    **dict.fromkeys(["ministral", "hunyuan_v1_dense", "hunyuan_v1_moe"], SIZED),
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {"no_rope_layer_interval": 2},
    "nemotron": {"num_key_value_heads": 8},
    "smollm3": {"no_rope_layer_interval": 2},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
}
"""What a family needs to have each of its kinds of layer at so small a depth."""


def write_model(folder, architecture="llama", tied=True, template=None, tokenizer=None, **sizes):
    tokenizer = tokenizer or fit_tokenizer(CORPUS, 320)
    tokenizer.chat_template = template or tokenizer.chat_template
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,
        "tie_word_embeddings": tied,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if architecture != "gpt2":
        settings |= {"num_key_value_heads": 2, "head_dim": 8}
    if architecture == "qwen3_5_text":
        settings |= RECURRENT
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings | sizes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
            if name.endswith("A_log"):  # A slow decay, so that a state from the wrong place would show.
                parameter.uniform_(-4, 0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def family_config(family, layers=None, **settings):
    """The default configuration of any `model_type`, shrunken: width 64, 4 heads of 16, 4 experts and windows of 16."""
    default = AutoConfig.for_model(family)
    text = default.get_text_config(decoder=True) if "text_config" in default.sub_configs else default
    chosen = {"num_hidden_layers": 2} | FAMILY_SETTINGS.get(text.model_type, {})
    chosen |= {"num_hidden_layers": layers} if layers else {}
    small = shrunken(AutoConfig.for_model(text.model_type, **chosen)) | settings
    return type(default).from_dict(small if text is default else shrunken(default) | {"text_config": small})


def write_family(folder, family, tokenizer=None, template=None, **settings):
    """Writes a tiny random model of any `model_type`. `settings` go to its language model's configuration."""
    tokenizer = tokenizer or fit_tokenizer(CORPUS, 320)
    tokenizer.chat_template = template or tokenizer.chat_template
    text = family_config(family).get_text_config(decoder=True).to_dict()
    usual = dict.fromkeys(text.keys() & {"vocab_size", "vocab_size_per_layer_input"}, len(tokenizer))
    usual |= dict.fromkeys(text.keys() & {"max_position_embeddings", "n_positions", "max_seq_len"}, 2048)
    usual |= {"eos_token_id": tokenizer.eos_token_id}
    random_model(family_config(family, **usual | settings), 0).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def plain_model(path):
    config = loaded_config(whole_config(str(path)))
    capped = getattr(config, "attn_logit_softcapping", None)  # transformers' sdpa attention leaves out the cap.
    arguments = {"attn_implementation": "eager"} if capped else {}
    model = auto_class(config).from_pretrained(path, config=config, dtype=torch.float32, **arguments).eval()
    for module in vision_modules(model):
        module.requires_grad_(False)
    return model
