"""Tiny random models."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from counterturn.learner.model.backbone import vision_modules
from counterturn.learner.model.loading import is_vlm, whole_config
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


def plain_model(path):
    seeing = is_vlm(whole_config(str(path)))
    kind = AutoModelForImageTextToText if seeing else AutoModelForCausalLM
    model = kind.from_pretrained(path, dtype=torch.float32).eval()
    for module in vision_modules(model) if seeing else ():
        module.requires_grad_(False)
    return model
