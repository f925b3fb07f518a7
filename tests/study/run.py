"""What each credit method is worth against GRPO, on small policies. docs/results/study.md has the results.

python tests/study/run.py FOLDER [--table adult.csv]

The same command goes on where it stopped. It leaves study.md and study.png in FOLDER.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])
os.environ["OMP_NUM_THREADS"] = "1"

from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.experiments.compare import compare

from study import audits, findings, report, starts
from study.settings import BASELINE, SETTINGS
from study.training import train_arm


def absolute(text):
    """Returns an argument as an absolute path."""
    return Path(text).resolve()


def results(futures):
    """Waits for each future in a dict, and returns their results under the same keys."""
    done = {}
    for key, future in futures.items():
        done[key] = future.result()
        print(f"Done: {key}", file=sys.stderr)
    return done


def main():
    """Runs whatever the folder lacks of the study, and writes its tables and figure."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=absolute)
    parser.add_argument("--table", type=absolute, help="The UCI Adult table, for the run with a pretrained model.")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    folder = options.folder

    warm_starts = [setting.start for setting in SETTINGS.values()]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results({start: pool.submit(starts.build, folder / "starts", start) for start in warm_starts})
        pairs = [(name, arm) for name, setting in SETTINGS.items() for arm in setting.arms]
        # The longest job begins first, so that no core waits for it at the end.
        real = {"SmolLM2-135M on Adult": pool.submit(findings.on_table, folder, options.table)} if options.table else {}
        training = {pair: pool.submit(train_arm, folder, *pair) for pair in pairs}
        auditing = {name: pool.submit(audits.audit, folder, name) for name in SETTINGS}
        plain = training["akinator", BASELINE].result()["runs"]  # The findings take its rate.
        others = {
            "Without the efficiency reward": pool.submit(findings.without_cost, folder),
            f"With a presence penalty of {findings.PENALTY}": pool.submit(findings.with_penalty, folder),
        }
        trained, scores = results(training), results(auditing)
        variants = {"`akinator`'s GRPO": plain} | results(others | real)

    arms = {name: {arm: trained[name, arm] for arm in setting.arms} for name, setting in SETTINGS.items()}
    comparisons = {
        name: compare({arm: row["runs"] for arm, row in each.items()}, baseline=BASELINE) for name, each in arms.items()
    }
    sizes = {name: load_recipe(each.recipe, each.keys).rollout.group_size for name, each in SETTINGS.items()}
    text = "\n".join([report.learning(comparisons, arms, sizes), report.audited(scores), report.findings(variants)])
    (folder / "study.md").write_text(text, encoding="utf-8")
    report.draw(comparisons, folder / "study.png")
    ratios = {
        f"{name}_{arm}_over_grpo": round(group["by_steps"]["mean"] / result["groups"][BASELINE]["by_steps"]["mean"], 3)
        for name, result in comparisons.items()
        for arm, group in result["groups"].items()
        if arm != BASELINE
    }
    print(f"{text}\n{json.dumps(ratios)}")


if __name__ == "__main__":
    main()
