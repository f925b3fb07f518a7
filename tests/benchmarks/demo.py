"""What the demo learns with InfoPO and with GRPO, over three seeds, beside its demonstrator.

It also times `counterturn play demo`, from its start to its end after the first prompt.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from support.commands import SIZES, apart, here, metrics

SEEDS = (0, 1, 2)
METHODS = ("infopo", "grpo")


def play_seconds(rounds):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        assert apart("play", "demo", "--json", input="").json()["messages"]
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    toy = parser.parse_args().toy
    command, keys, seeds = (here, [*SIZES, "--debug"], SEEDS[:1]) if toy else (apart, [], SEEDS)
    rises = {method: [] for method in METHODS}
    for seed in seeds:
        script = command("eval", "demo", *keys, f"seed={seed}", "--demonstrator", "--json").json()["success"]
        starts = set()
        for method in METHODS:
            with tempfile.TemporaryDirectory() as out:
                began = time.perf_counter()
                command(
                    "train", "demo", *keys, f"seed={seed}", f"credit.method={method}", "--out", out, "--json"
                ).json()
                seconds, (first, *_, last) = time.perf_counter() - began, metrics(Path(out))
            starts.add(first["eval_success"])
            rises[method].append(last["eval_success"] - first["eval_success"])
            print(
                f"seed {seed}  {method:6}  demonstrator {script:.3f}  success {first['eval_success']:.3f} -> "
                f"{last['eval_success']:.3f}  turns {last['eval_turns']:.2f}  {seconds:.0f} s",
                flush=True,
            )
        assert len(starts) == 1, "The methods did not start from the same policy on the same games."
    result = {f"{method}_least_rise": min(own) for method, own in rises.items()}
    result["play_seconds"] = play_seconds(1 if toy else 5)
    infopo, grpo = (statistics.mean(rises[method]) for method in METHODS)
    ratio = {"infopo_rise_over_grpo_rise": round(infopo / grpo, 3) if grpo > 0 else None}
    print(json.dumps({name: round(value, 3) for name, value in result.items()} | ratio))


if __name__ == "__main__":
    main()
