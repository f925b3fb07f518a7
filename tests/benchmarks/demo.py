"""What the demo learns with InfoPO and with GRPO, over three seeds, beside its demonstrator."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from support.commands import apart, metrics

SEEDS = (0, 1, 2)
METHODS = ("infopo", "grpo")


def main():
    rises = {method: [] for method in METHODS}
    for seed in SEEDS:
        script = apart("eval", "demo", f"seed={seed}", "--demonstrator", "--json").json()["success"]
        starts = set()
        for method in METHODS:
            with tempfile.TemporaryDirectory() as out:
                began = time.perf_counter()
                apart("train", "demo", f"seed={seed}", f"credit.method={method}", "--out", out, "--json").json()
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
    result["infopo_rise_over_grpo_rise"] = statistics.mean(rises["infopo"]) / statistics.mean(rises["grpo"])
    print(json.dumps({name: round(value, 3) for name, value in result.items()}))


if __name__ == "__main__":
    main()
