"""Teaches a tiny policy to play the frameworks' examples: it looks up some country, and answers with the result.

It attends to the last few tokens only, so it learns on short texts and then behaves alike under any framework's prompt.
"""

import json
import random
from importlib.metadata import distribution

import torch
from transformers import AutoModelForCausalLM

from counterturn.learner.model.scratch import fit_tokenizer

from support.models import write_model
from support.templates import CALLING

CAPITALS = {"Peru": "Lima", "Ghana": "Accra", "Nepal": "Kathmandu", "Fiji": "Suva"}
WINDOW = 24
LENGTH = 64
STEPS = 300
BATCH = 12


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def exchange(rng):
    """Returns the end of a context and a reply. The rarer answers are for frameworks that demand a call."""
    country, city = rng.choice(list(CAPITALS.items()))
    look_up = call("capital_of", country=country)
    if rng.random() < 0.35:
        # A policy that is sure of every token would have no mismatch, whatever the learner did.
        return f"What is the capital of {rng.choice(list(CAPITALS))}?", look_up
    if rng.random() < 0.3:
        function = {"name": "capital_of", "arguments": {"country": country}}
        reworded = [{"id": "call_0_0", "type": "function", "function": function}]
        return f"{reworded}<|end|>\n<|user|>\nObservation:\n{city}", call("final_answer", answer=city)
    answer = call("final_result", city=city) if rng.random() < 0.15 else json.dumps({"city": city})
    return f"{look_up}<|end|>\n<|tool|>\n{city}", answer


def write_geographer(folder):
    rng = random.Random(0)
    # With these words, the longest prompt has less than half the tokens.
    longest = distribution("smolagents").locate_file("smolagents/prompts/toolcalling_agent.yaml").read_text()
    tokenizer = fit_tokenizer([longest, *(text for _ in range(200) for text in exchange(rng))], 900)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    sizes = {"sliding_window": WINDOW, "max_position_embeddings": 8192, "initializer_range": 0.05}
    model = AutoModelForCausalLM.from_pretrained(write_model(folder, "mistral", True, CALLING, tokenizer, **sizes))
    optimiser = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, STEPS, pct_start=0.1, cycle_momentum=False)
    for _ in range(STEPS):
        ids = torch.randint(len(tokenizer), (BATCH, LENGTH))
        labels = torch.full_like(ids, -100)
        for row in range(BATCH):
            context, reply = exchange(rng)
            target = tokenizer.encode(f"{reply}<|end|>")
            text = (tokenizer.encode(f"{context}<|end|>\n<|assistant|>\n") + target)[-LENGTH:]
            ids[row, -len(text) :] = torch.tensor(text)
            labels[row, -len(target) :] = torch.tensor(target)
        hidden = model.model(ids[:, :-1]).last_hidden_state
        taught = labels[:, 1:] >= 0
        torch.nn.functional.cross_entropy(model.lm_head(hidden[taught]), labels[:, 1:][taught]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return str(folder)
