"""The sizes of the GPU recipes' models, as their public configurations give them. No weights are needed."""

from transformers import AutoConfig

QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
QWEN3_4B = QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12_288}
QWEN3_30B = QWEN3 | {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
TIED = {"tie_word_embeddings": True}
LONG = {"max_position_embeddings": 262_144}

CONFIGS = {
    "Qwen/Qwen3-1.7B": (
        "qwen3",
        QWEN3
        | TIED
        | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    ),
    "Qwen/Qwen3-4B": ("qwen3", QWEN3_4B | TIED),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", QWEN3_4B | TIED | LONG),
    "Qwen/Qwen3-8B": ("qwen3", QWEN3_8B),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", QWEN3_30B),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": ("qwen3_moe", QWEN3_30B | LONG),
    "Qwen/Qwen3-VL-8B-Instruct": (
        "qwen3_vl",
        {
            "text_config": QWEN3_8B
            | LONG
            | {"rope_parameters": {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}},
            "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096},
        },
    ),
    "Qwen/Qwen3.5-4B": (
        "qwen3_5_text",
        TIED
        | LONG
        | {"vocab_size": 248_320, "hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
}
"""The architecture and the settings of each model. Of Qwen3.5, only the language model is ever loaded."""


def write_config(name, folder):
    """Writes the configuration of the model with this name on the Hub, and returns its folder."""
    architecture, settings = CONFIGS[name]
    AutoConfig.for_model(architecture, **settings).save_pretrained(folder / name)
    return str(folder / name)
