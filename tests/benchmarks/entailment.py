"""How many of longqa's right and wrong two-hop claims each NLI model supports: entailment.py MODEL [MODEL...]"""

import argparse
import json

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from counterturn.credit.rewards.verifier import pair
from counterturn.envs import Turn
from counterturn.envs.benchmarks.longqa.game import LongQA
from counterturn.envs.benchmarks.longqa.generated import generate

TASKS = 30
SMALLEST = "cross-encoder/nli-deberta-v3-xsmall"
THRESHOLDS = (0.5, 0.1)
CASES = {"right": [(0, 0)], "wrong": [(1, 1), (0, 1)]}
"""The route whose passages are cited, and the one whose answer is given. Route 0 is the true one."""


def asked(task, cited, answered):
    game = LongQA()
    game.reset(task, 0)
    routes = generate(task, game.hops, game.distractors).routes
    passages = [name for _, name in routes[cited].hops]
    for name in passages:
        game.step({"content": f"READ {name}"})
    final = game.step({"content": f"FINAL {routes[answered].answer} | {' '.join(passages)}"})
    return pair(Turn(message={}, info=final.info))


@torch.no_grad()
def supported(name, tasks):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSequenceClassification.from_pretrained(name)
    counts = {}
    for case, routes in CASES.items():
        premises, claims = zip(*(asked(task, *own) for task in range(tasks) for own in routes), strict=True)
        logits = model(**tokenizer(list(premises), list(claims), padding=True, return_tensors="pt")).logits
        entailment = logits.softmax(-1)[:, model.config.label2id["entailment"]]
        counts[case] = {"claims": len(claims)} | {str(own): int((entailment >= own).sum()) for own in THRESHOLDS}
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALLEST])
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    arguments = parser.parse_args()
    print(json.dumps({name: supported(name, 1 if arguments.toy else TASKS) for name in arguments.models}))
