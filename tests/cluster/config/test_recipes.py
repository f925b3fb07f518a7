import contextlib
import importlib.util
import sys
import tomllib
from importlib.metadata import version

import pytest
import tomli_w

from counterturn.cluster.checks import check
from counterturn.cluster.config.loader import BUILT_IN
from counterturn.cluster.config.overrides import as_arguments
from counterturn.cluster.config.parse import load_recipe, parse_recipe, recipe_table
from counterturn.cluster.planning.capacity import Capacity
from counterturn.cluster.store.opening import require_fit
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.credit import Constraints
from counterturn.learner.model.scratch import TEMPLATE

from support import alfworld
from support.census import write_census
from support.commands import GAMES, apart, contents, here, train
from support.encoders import write_encoder
from support.models import write_model
from support.vision import write_seeing_model

NAMES = sorted(path.stem for path in BUILT_IN.glob("*.toml"))
MACHINES = {"infopo-akinator-24gb": (1, 1), "infopo-akinator-80gb": (1, 1), "infopo-akinator-16gpu": (2, 8)}
MACHINES |= dict.fromkeys(("akinator-study", "infopo-colbench", "infopo-tau2", "infopo-usergym"), (1, 8))
MACHINES |= {f"self-guide-{name}": (1, 8) for name in ("alfworld", "scienceworld", "webshop")}
MACHINES |= dict.fromkeys(("ica-research", "cvt-longqa"), (1, 8))
MACHINES |= {"infopo-akinator-8gpu": (1, 8), "infopo-akinator-moe": (3, 8), "infopo-akinator-moe-lora": (1, 8)}
"""Nodes, and the GPUs of each."""


def assert_refused(result, *words):
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith("Error: ") and result.err.count("\n") == 1
    for word in words:
        assert word in result.err


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """For the models on the Hub."""
    template = TEMPLATE + "{{ '<think>' if add_generation_prompt and enable_thinking }}"
    return write_model(tmp_path_factory.mktemp("stand-in"), template=template, max_position_embeddings=40_960)


@pytest.mark.parametrize("name", NAMES)
def test_a_built_in_recipe_passes_check_for_its_machine_and_is_stored_as_it_was_read(
    name, stand_in, monkeypatch, tmp_path
):
    """The benchmarks' own packages are not installed here. Their environments are replaced."""
    recipe, (nodes, gpus) = load_recipe(name), MACHINES.get(name, (0, 0))
    capacity = Capacity(is_cluster=True, cpus=64 * nodes, gpus=nodes * gpus, gpus_on_a_node=gpus) if nodes else None
    monkeypatch.setattr(check, "connected", lambda _: contextlib.nullcontext(capacity))
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda mod, *more, real=importlib.util.find_spec: mod == "vllm" or real(mod, *more)
    )
    overrides = [f"{role}.model={stand_in}" for role in recipe.roles]
    overrides += [f"model.path={stand_in}"] * (name not in ("akinator", "demo", "starter"))
    if name == "cvt-longqa":
        write_encoder(tmp_path)
        overrides += [f"credit.cvt.{key}={tmp_path}" for key in ("nli", "pccc.outcome_model", "pccc.selection_model")]
    if name == "ica-research":
        overrides.append(f"model.path={write_seeing_model(tmp_path, 'qwen3_vl', positions=32_768)}")
    overrides += [
        f"env.name={GAMES.with_name('talks.py')}:Interview",
        f"env.roles={','.join(role[4:] for role in recipe.roles)}",
    ] * name.endswith(("tau2", "usergym", "webarena"))
    overrides += ["env.columns=hair,job,city,pet,drink,hat,sport", "env.holdout=0.1"] * (name == "akinator-study")
    overrides += ["rollout.max_context=8192"] * (name == "colbench")  # SmolLM2's own.
    if name.startswith("interview"):
        # `check` plans an RL run, which needs larger groups than the warm start has.
        overrides += [f"env.data={write_census(tmp_path)}", "rollout.group_size=4"]
    if name.endswith("alfworld"):
        alfworld.require_alfworld()
        for task, split in enumerate(("train", "valid_seen")):
            alfworld.write_game(tmp_path / split / "one", task)
        overrides.append(f"env.data={tmp_path}")
    plan = here("check", name, *overrides, "--json").json()
    assert (
        plan["warnings"] == []
        and sum(pool["actors"] * pool["gpus"] for pool in plan["placement"].values()) == nodes * gpus
    )
    stored = tomli_w.dumps(recipe_table(recipe))
    assert parse_recipe(tomllib.loads(stored)) == recipe
    assert str(BUILT_IN.parent) not in stored


def test_a_file_extends_a_recipe_and_its_paths_are_relative_to_it(tmp_path):
    (tmp_path / "mine.toml").write_bytes(
        b'\xef\xbb\xbfextends = "demo"\r\n[env]\r\ndata = "t.csv"\r\ncandidates = 2\r\n'
    )
    recipe = load_recipe(str(tmp_path / "mine.toml"), ["env.candidates=8", "env.columns=age, sex", "learner.lr=1e-5"])
    assert (
        recipe.env.options.items() >= {"data": tmp_path / "t.csv", "candidates": 8, "columns": ("age", "sex")}.items()
    )
    assert (recipe.learner.lr, list(recipe.methods)) == (1e-5, ["infopo"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("rollout.goups=2", ["Did you mean rollout.groups?"]),
        ("rolout.groups=2", ["Did you mean rollout.groups?"]),
        ("lr=0.1", ["Did you mean learner.lr?"]),
        ("env.candidate=8", ["Did you mean env.candidates?"]),
        ("credit.infopo.bta=1", ["Did you mean credit.infopo.beta?"]),
        ("credit.beta=1", ["Did you mean credit.infopo.beta?"]),
        ("credit.method=infpo", ["Did you mean infopo?"]),
        ("env.name=akinatr", ["Did you mean akinator?"]),
        ("env.name=gone.py:Game", ["gone.py"]),
        ("steps=many", ["steps='many'", "integer"]),
        ("steps=0", ["steps must be at least 1"]),
        ("steps=true", ["true or false"]),
        ("learner.lr=nan", ["learner.lr", "finite"]),
        ("rollout=3", ["rollout is a section"]),
        ("steps", ["key=value"]),
        ("sampling.presence_penalty=1.5", ["presence_penalty", "the learner does not apply it"]),
        ("sampling.top_k=2", ["top_k", "the learner does not apply it"]),
        ("env.data=gone.csv", ["gone.csv", "No such file"]),
        ("env.data=~nobody-here/t.csv", ["~nobody-here/t.csv", "No such file"]),
        ("env.name=~nobody-here/e.py:Game", ["~nobody-here/e.py"]),
        ("model.path=~nobody-here/model", ["~nobody-here/model"]),
        ("env.columns=hair,jb", ["no column 'jb'", "Did you mean job?"]),
        ("env.columns=hair env.candidates=5", ["2 distinct rows", "env.candidates=5"]),
        ("env.holdout=0", ["eval.split=test"]),
        ("eval.split=train", ["would not be held out"]),
        ("model.path=./no/such/model", ["no such folder"]),
        ("rollout.max_context=20", ["The first prompt has"]),
        ("device=cuda learner.ranks=4000", ["needs 4001 GPUs"]),
    ],
)
def test_a_mistake_gets_one_message_and_nothing_is_written(tmp_path, override, words):
    assert_refused(train(tmp_path / "run", *override.split()), *words)
    assert not (tmp_path / "run").exists()


def test_a_recipe_that_is_missing_broken_or_circular(tmp_path):
    assert_refused(here("check", "dmo"), "Did you mean demo?")
    (tmp_path / "r.toml").write_text("steps = = 3")
    assert_refused(here("check", tmp_path / "r.toml"), "not valid TOML", "line 1")
    (tmp_path / "r.toml").write_text('extends = "r.toml"')
    assert_refused(here("check", tmp_path / "r.toml"), "extends itself")


@pytest.mark.parametrize("names", [["notes.txt"], ["run.json", "recipe.toml"]])
@pytest.mark.parametrize("command", ["train", "sft"])
def test_an_out_that_holds_something_else_is_left_alone(tmp_path, command, names):
    for name in names:
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / names[0], tmp_path / names[0] / "below"):
        assert_refused(here(command, "demo", "steps=1", "--out", out), str(out))
    assert contents(tmp_path) == before


def test_a_folder_with_only_a_log_is_no_run_and_sft_appends_to_the_log(tmp_path):
    run = RunFolder(tmp_path)
    run.log.write_text("An earlier attempt.\n")
    assert not run.has_begun()
    assert_refused(here("status", tmp_path), "not a run's folder")
    require_fit(run, load_recipe("demo"), "train")

    here("sft", "demo", "steps=1", "rollout.groups=1", "rollout.group_size=1", "--out", tmp_path, "--json").json()
    earlier, *lines = run.log.read_text().splitlines()
    assert earlier == "An earlier attempt."
    assert any(" INFO step 1/1  loss " in line for line in lines)


def test_a_log_does_not_hide_a_folders_other_files(tmp_path):
    for name in ("run.log", "notes.txt"):
        (tmp_path / name).write_text("Mine.")
    before = contents(tmp_path)
    assert_refused(here("sft", "demo", "steps=1", "--out", tmp_path), "is not a run's folder")
    assert contents(tmp_path) == before


def test_a_public_class_keeps_the_name_under_which_runs_have_stored_it():
    """`Constraints` is the one public class that a recipe can use as it is. If it moves, migrate stored recipes."""
    recipe = load_recipe("demo", as_arguments({"credit.method": ["grpo", Constraints]}))
    assert recipe_table(recipe)["credit"]["method"] == "grpo,counterturn.credit.constraints:Constraints"


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert importlib.util.find_spec("vllm") is None
    assert_refused(here("check", "demo", "rollout.engine=vllm"), "pip install '.[gpu]'")


def test_the_starter_policy_says_what_another_table_needs(adult):
    (warning,) = here("check", "demo", f"env.data={adult}", "--json").json()["warnings"]
    assert "`counterturn sft`" in warning and "real model" in warning


def test_another_environment_does_not_inherit_the_keys_of_the_first():
    assert load_recipe("demo", [f"env.name={GAMES}:Chatter"]).env.options == {"trouble": "", "every": 1}


def test_another_method_does_not_inherit_the_keys_of_a_users_own(tmp_path):
    (tmp_path / "r.toml").write_text(f"[credit]\nmethod = '{GAMES}:TurnCounter'\nturn_counter.start = 5")
    assert list(load_recipe(str(tmp_path / "r.toml"), ["credit.method=grpo"]).methods) == ["grpo"]
    both = load_recipe(str(tmp_path / "r.toml"), [f"credit.method=infopo,{GAMES}:TurnCounter"])
    assert both.methods["turn_counter"].options == {"start": 5}


def test_a_key_is_a_path_by_its_type(tmp_path):
    (tmp_path / "r.toml").write_text(f"[env]\nname = '{GAMES}:Ledger'\ndata = 'owner/set'\nnotes = 'n.txt'")
    options = load_recipe(str(tmp_path / "r.toml")).env.options
    assert (options["data"], options["notes"]) == ("owner/set", tmp_path / "n.txt")


def test_a_template_that_drops_tools_is_refused():
    assert_refused(here("check", "demo", f"env.name={GAMES}:Ledger", "env.tools=true"), "leaves out", "tools")


def test_a_rate_that_is_too_high_for_the_models_width_is_warned_of():
    (warning,) = here("check", "demo", "learner.lr=0.01", "--json").json()["warnings"]
    assert "learner.lr=0.01" in warning


def test_help_loads_neither_torch_nor_ray():
    script = (
        "import sys; sys.modules.update(torch=None, ray=None); from counterturn.cluster.cli.main import main; main()"
    )
    result = apart("--help", command=[sys.executable, "-c", script])
    assert result.code == 0 and "train" in result.out
    assert apart("--version", command=[sys.executable, "-c", script]).out == f"counterturn {version('counterturn')}\n"
