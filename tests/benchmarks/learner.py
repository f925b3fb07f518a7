"""The learner's step on a prefix tree against the same step on flat sequences, with GRPO and with InfoPO.

One group of 8 episodes: a prompt of 512 tokens, then 8 turns of a 32-token action and a 32-token observation, with a
6-token placeholder; 4 layers of width 384 and a vocabulary of 4,096; one thread. The flat side has one merged sequence
for each episode, and computes logits only where they are scored. Both sides include rendering and the optimiser.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.credit.combine import Combination
from counterturn.credit.infopo import InfoPO
from counterturn.envs import Episode, Group, Turn
from counterturn.learner.chat import set_context
from counterturn.learner.losses import PPO
from counterturn.learner.optimizer import Optimizer, OptimizerOptions

from support.flat import flat_backward
from support.learning import load_chat, make_learner, tree_step, user
from support.models import plain_model, write_model

VOCABULARY, EPISODES, PROMPT, TURNS, ACTION, OBSERVATION, PLACEHOLDER = 4096, 8, 512, 8, 32, 32, 6
SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "initializer_range": 0.02}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 64}
ROUNDS = 7
# The template adds no tokens but the one that ends an action, so that every length above is exact.
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '<end>' if m.role == 'assistant' }} {% endfor %}"


def words(rng, count):
    return " ".join(f"w{rng.randrange(1, VOCABULARY)}" for _ in range(count))


def write_workload(folder):
    words_only = Tokenizer(models.WordLevel({"<end>": 0} | {f"w{i}": i for i in range(1, VOCABULARY)}, "<end>"))
    words_only.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words_only, eos_token="<end>")
    path = write_model(folder, tied=False, template=TEMPLATE, tokenizer=tokenizer, **SIZES, **HEADS)
    chat, rng = load_chat(path), random.Random(0)
    prompt = [user(words(rng, PROMPT))]
    group = Group(episodes=[Episode(prompt=prompt, reward=index % 2) for index in range(EPISODES)])
    for episode in group.episodes:
        tokens = []
        for _ in range(TURNS):
            context, action = chat.next_context(episode, tokens), chat.encode(words(rng, ACTION - 1) + "<end>")
            turn = Turn(message=chat.message(action), action=action, logprobs=[-8.3] * ACTION)
            turn.observation = [user(words(rng, OBSERVATION))]
            set_context(turn, context, tokens)
            episode.turns.append(turn)
            tokens = context + action
        assert len(tokens) == PROMPT + TURNS * (ACTION + OBSERVATION) - OBSERVATION
    return path, chat, [group]


def sides(path, chat, groups, methods):
    """The tree's step and the flat one, once it is shown that they give the same advantages and gradient."""
    flat = plain_model(path)
    outcome, gradient = tree_step(make_learner(path, methods), groups)
    credits = flat_backward(flat, groups, chat, methods, PPO())
    torch.testing.assert_close(outcome.credits[0].advantage, credits[0].advantage, atol=1e-3, rtol=0)
    torch.testing.assert_close(gradient, {name: own.grad for name, own in flat.named_parameters()}, atol=1e-5, rtol=0)
    flat.zero_grad()
    learner, optimizer = make_learner(path, methods), Optimizer(flat, OptimizerOptions())

    def flat_step():
        flat_backward(flat, groups, chat, methods, PPO())
        optimizer.step(1, 1)

    return lambda: learner.step(groups, 1, 1), flat_step


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        workload = write_workload(folder)
        grpo, flat_grpo = sides(*workload, Combination({}))
        placeholder = words(random.Random(1), PLACEHOLDER)
        infopo, flat_infopo = sides(*workload, Combination({"infopo": InfoPO(placeholder=placeholder)}))
    steps = {"grpo": grpo, "infopo": infopo, "flat_grpo": flat_grpo, "flat_infopo": flat_infopo}
    rounds = []
    for _ in range(1 + ROUNDS):  # The first warms up.
        seconds = {}
        for name, step in steps.items():
            began = time.process_time()
            step()
            seconds[name] = time.process_time() - began
        rounds.append(seconds)
        print("CPU seconds:", *(f"{name} {value:.2f}" for name, value in seconds.items()), sep="  ", flush=True)
    pairs = [("infopo", "grpo"), ("infopo", "flat_grpo"), ("flat_infopo", "infopo")]
    ratios = {f"{a}_over_{b}": statistics.median(own[a] / own[b] for own in rounds[1:]) for a, b in pairs}
    print(json.dumps({name: round(ratio, 3) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    main()
