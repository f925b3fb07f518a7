"""Writes the policy `builtin:twenty-questions`. Usage: python -P tests/study/guesser.py FOLDER

It imitates the game's demonstrator. `sft` would see one sampled guess in each game, and from random weights that is
too little to learn what the replies say of the numbers. Here the target is the demonstrator's whole distribution: over
its next action in each turn, and over the number that it would name there.
"""

import random
import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from counterturn.cluster.planning.vocabulary_check import KEY, note_words
from counterturn.envs.benchmarks.twenty_questions.game import TwentyQuestions
from counterturn.envs.benchmarks.twenty_questions.questions import DISTINCT, QUESTIONS
from counterturn.learner.model.scratch import write_untrained
from counterturn.learner.options.learner import OptimizerOptions
from counterturn.learner.options.model import ScratchOptions
from counterturn.learner.training.muon import Muon

STEPS, GAMES = 800, 12
SILENCE = 0.03
"""This share of the questions gets the reply `unknown`, so that InfoPO has a placeholder that the policy knows."""
SIZES = ScratchOptions(layers=2, width=64, heads=2, context=1024)


def play(game, task, rng):
    """Returns a game's prompt, and for each turn the numbers left, the questions left, the question and the reply."""
    prompt, turns = game.reset(task, 0).messages, []
    left, unasked = prompt[-1]["content"].split()[-game.candidates :], rng.sample(list(QUESTIONS), len(QUESTIONS))
    for _ in range(game.max_questions):
        question = f"{unasked[-1]}?"
        step = game.step({"content": "" if rng.random() < SILENCE else question})
        turns.append((left, unasked, question, step.observation[0]["content"]))
        left, unasked = step.info["state"].split()[:-2], unasked[:-1]
    return prompt, [*turns, (left, [], "", "")]


def example(game, tokenizer, prompt, turns, rng):
    """Returns a game with an answer branching off before each turn: ids, positions, branches and targets [tokens]."""
    rows = []

    def add(text, branch, targets=()):
        ids = tokenizer.encode(text)
        start = sum(row[2] in (0, branch) for row in rows)
        targets = [*targets, *[{}] * (len(ids) - len(targets))]
        rows.extend(zip(ids, range(start, start + len(ids)), [branch] * len(ids), targets, strict=False))

    add("".join(f"<|{message['role']}|>{message['content']}<|end|>" for message in prompt), 0)
    for branch, (left, unasked, question, reply) in enumerate(turns, 1):
        haste = game.haste if unasked else 1
        add("<|assistant|>", 0, [{"Answer": haste} | {name: (1 - haste) / len(unasked) for name in unasked}])
        numbers = {f" {number}": 1 / len(left) for number in left}
        add(f"Answer: {rng.choice(left)}", branch, [{":": 1}, numbers, {"<|end|>": 1}])
        if question:
            add(f"{question}<|end|><|user|>{reply}<|end|>", 0, [{"?": 1}, {"<|end|>": 1}])
    *columns, shares = zip(*rows, strict=True)
    targets = torch.zeros(len(rows), len(tokenizer))
    for target, words in zip(targets, shares, strict=True):
        if words:
            target[tokenizer.convert_tokens_to_ids([word.replace(" ", "Ġ") for word in words])] = torch.tensor(
                list(words.values()), dtype=torch.float32
            )
    return *map(torch.tensor, columns), targets


def write(folder):
    """Trains the policy, and saves it in bfloat16."""
    game, rng = TwentyQuestions(), random.Random(0)
    tasks = game.tasks("train")
    sample = [play(game, task, rng) for task in tasks[:300]]
    texts = [message["content"] for prompt, _ in sample for message in prompt]
    texts += [text for _, turns in sample for turn in turns for text in turn[2:]]
    write_untrained(folder, SIZES, [*texts, *(f"Answer: {number}" for number in DISTINCT)], seed=0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    # The written weights attend to near and equal words, for look-ups. This game needs attention to all the replies.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    optimizer = Muon(model, OptimizerOptions(lr=1e-2, warmup=20, schedule="linear"))
    for step in range(1, STEPS + 1):
        games = [example(game, tokenizer, *play(game, rng.choice(tasks), rng), rng) for _ in range(GAMES)]
        ids, positions, branches, targets = (pad_sequence(each, batch_first=True) for each in zip(*games, strict=True))
        seen = ((branches[:, None, :] == 0) | (branches[:, None, :] == branches[:, :, None])).tril()
        logprobs = model(ids, attention_mask=seen[:, None], position_ids=positions).logits.log_softmax(-1)
        divergence = torch.nn.functional.kl_div(logprobs, targets, reduction="batchmean")
        divergence.backward()
        optimizer.step(step, STEPS)
        if step % 100 == 0:
            print(f"step {step}/{STEPS}  KL from the demonstrator {divergence.item():.2f} nats a game")
    setattr(model.config, KEY, "")
    note_words(model.config, sample[0][0])
    model.to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    write(Path(sys.argv[1]))
