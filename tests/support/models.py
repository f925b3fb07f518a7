"""Tiny random models."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from counterturn.learner.scratch import fit_tokenizer

CORPUS = ["Is the pet cat? Yes. No. Answer: P1 P2 P3 P4 No information found. hello world"] * 4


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
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings | sizes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def plain_model(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()
