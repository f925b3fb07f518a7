"""Commands that run no model start quickly, because they import none of the packages that take seconds."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from counterturn.cluster.config.loader import BUILT_IN

from support.commands import apart
from support.simulators import simulator

RUN = Path(__file__).parents[2] / "stored" / "run-2"
SCRIPT = """
import json, sys
from counterturn.cluster.cli.main import main
from counterturn.cluster.config.parse import load_recipe

commands, recipes = json.loads(sys.argv[1])
for recipe in recipes:
    load_recipe(recipe)
results = {}
for command in commands:
    sys.argv = ["counterturn", *command.split()]
    try:
        main()
    except SystemExit as end:
        results[command] = [end.code, *sorted({"torch", "transformers", "ray", "vllm"} & sys.modules.keys())]
print(json.dumps(results))
"""


@pytest.mark.slow
def test_commands_that_run_no_model_import_neither_torch_nor_ray(tmp_path):
    shutil.copytree(RUN, tmp_path / "run")
    (tmp_path / "actions.json").write_text('["Hello."]')
    with simulator(lambda _: "Hello.") as user:
        codes = {
            "play demo --actions actions.json": 0,
            **{f"new {kind} {kind}": 0 for kind in ("env", "agent", "prompts", "support")},
            "play env/my_env.toml --actions actions.json": 0,
            "play agent/my_agent.toml": 0,
            "play prompts/prompts.toml": 0,
            f"play support/support.toml --actions actions.json {' '.join(user.keys_for('user'))}": 0,
            "status run": 0,
            "view run --export run.html": 0,
            "check demo step=1": 2,
            "train demo step=1 --out other": 2,
            "sft starter step=1 --out other": 2,
        }
        recipes = [path.stem for path in BUILT_IN.glob("*.toml")]
        result = apart(
            json.dumps([list(codes), recipes]), command=[sys.executable, "-c", SCRIPT], cwd=tmp_path, input=""
        )
    assert result.code == 0, result.err
    assert json.loads(result.out.splitlines()[-1]) == {command: [code] for command, code in codes.items()}, result.err
    assert user.requests
