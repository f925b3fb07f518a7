"""What each credit method is worth against GRPO. docs/results/study.md has the results.

python tests/study/run.py FOLDER [--table adult.csv]

The same command goes on where it stopped. It leaves study.md and study.png in FOLDER.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])
os.environ["OMP_NUM_THREADS"] = "1"

from counterturn.cluster.experiments.compare import compare

from study import audits, report, starts, transfer
from study.settings import BASELINE, TASKS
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
    parser.add_argument("--table", type=absolute, help="The UCI Adult table, for the runs with a pretrained model.")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    folder = options.folder

    # Each job gets a new process, since one that trains many runs keeps much of their memory.
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        # The longest job begins first, so that no core waits for it at the end.
        real = pool.submit(transfer.pretrained, folder / "pretrained", options.table) if options.table else None
        for start in filter(None, (task.start for task in TASKS.values())):
            pool.submit(getattr(starts, start), folder / "starts" / start).result()
        demo = pool.submit(transfer.demo, folder / "demo")
        auditing = {name: pool.submit(audits.audit, folder, name) for name in TASKS}
        training = {
            (name, arm): pool.submit(train_arm, folder, name, arm) for name in TASKS for arm in TASKS[name].arms
        }
        audited, trained = results(auditing), results(training)

    comparisons = {
        name: compare({arm: trained[name, arm].runs for arm in task.arms}, baseline=BASELINE)
        for name, task in TASKS.items()
    }
    tables = [report.learning(comparisons, trained), report.tuning(trained), report.audits(audited, comparisons)]
    tables += [report.ranking(audited, comparisons), *(report.curves(each.result()) for each in (real, demo) if each)]
    (folder / "study.md").write_text(text := "\n".join(tables), encoding="utf-8")
    report.draw(comparisons, folder / "study.png")
    print(text)


if __name__ == "__main__":
    main()
