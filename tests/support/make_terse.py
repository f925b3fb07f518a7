"""Writes `tests/support/terse/`, the policy of the tests' small runs. Usage: python -P tests/support/make_terse.py

It plays the demo's game by the rules and without thought, in a third of the starter policy's time.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from counterturn.envs.benchmarks.akinator.game import Akinator

SIZES = ["sft.scratch.layers=2", "sft.scratch.width=32", "sft.scratch.heads=1", "steps=400"]


def transcript(game, task):
    rng, messages = random.Random(task), list(game.reset(task, task).messages)
    (_, *columns), *rows = (line.split(" | ") for line in messages[-1]["content"].splitlines())
    while True:
        (name, *values), column = rng.choice(rows), rng.randrange(len(columns))
        action = f"Answer: {name}" if rng.random() < 0.45 else f"Is the {columns[column]} {values[column]}?"
        messages.append({"role": "assistant", "content": action})
        if (step := game.step(messages[-1])).done:
            return {"messages": messages}
        messages += step.observation


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        data, out, game = Path(folder, "games.jsonl"), Path(folder, "run"), Akinator()
        data.write_text("\n".join(json.dumps(transcript(game, task)) for task in game.tasks("train")))
        command = [Path(sys.executable).with_name("counterturn"), "sft", "starter", f"sft.data={data}", *SIZES]
        subprocess.run([*command, "--out", out], check=True)
        shutil.copytree(out / "model", Path(__file__).with_name("terse"), dirs_exist_ok=True)
