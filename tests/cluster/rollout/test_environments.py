"""What every built-in environment must do, on its real engine."""

import os
from contextlib import closing

import pytest

from counterturn.actors.rollout.branching import RecordedEpisode, play_branch
from counterturn.actors.rollout.episode import demonstrator, play_episode
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.planning.local_envs import open_envs
from counterturn.credit import Branch
from counterturn.credit.combine import METHODS
from counterturn.envs import Turn
from counterturn.envs.benchmarks.scienceworld.game import ScienceWorld
from counterturn.envs.hosting.plugins import ENVIRONMENTS
from counterturn.learner.model.scratch import fit_tokenizer

from support import alfworld
from support.census import write_census
from support.commands import forked, groups, here, metrics
from support.models import CORPUS, write_model
from support.simulators import simulator
from support.templates import NEWLINES

SHORT = ["rollout.groups=1", "rollout.group_size=2", "rollout.max_turns=2", "sampling.max_tokens=4", "eval.every=0"]
WITHOUT_MODELS = ["credit.cvt.nli=", "credit.cvt.pccc.outcome_model=", "credit.cvt.pccc.selection_model="]
ELSEWHERE = ("webarena", "agent", "prompts", "gymnasium", "openenv", "verifiers")
"""These need sites or a user's code, and have tests of their own."""
WITHOUT_SITES = [name for name in ENVIRONMENTS if name not in ELSEWHERE]
OFFERS = {
    **dict.fromkeys(
        ("belief", "igpo"),
        ("needs a gold_answer, and {} gives none", ("akinator", "interview", "longqa", "research", "twenty-questions")),
    ),
    "ica": ("reports evidence, and {} does not", ("longqa", "research", "toolbench")),
}
"""What a method says of an environment that lacks what it needs, and those that have it."""
FEWER = {
    **dict.fromkeys(("distill", "gae", "ragen"), ("akinator",)),
    "belief": ("akinator", "toolbench"),
    "tree": ("akinator", "research", "colbench"),
}
"""These ask no more of an environment than `grpo`, `igpo` or `fork` does, so they are tried on only a few."""
LONG_HORIZONS = ("alfworld", "scienceworld", "webshop")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With room for long prompts, and a template that takes tools."""
    folder, tokenizer = tmp_path_factory.mktemp("roomy"), fit_tokenizer(CORPUS, 320)
    return write_model(
        folder, tokenizer=tokenizer, template=NEWLINES, max_position_embeddings=2**15, num_hidden_layers=1
    )


@pytest.fixture(scope="module")
def user():
    with simulator(lambda _: "Yes.") as server:
        yield server.keys_for("user")


@pytest.fixture(scope="module")
def jvm():
    """Keeps ScienceWorld's alive from one test to the next."""
    with closing(ScienceWorld()) as own:
        own.reset(0, 0)
        yield


@pytest.fixture
def _engine(name, request):
    if name == "scienceworld":
        request.getfixturevalue("jvm")


@pytest.fixture
def recipe(name, model, user, tmp_path):
    """The arguments that name it."""
    keys = [name, f"model.path={model}", *user * (name in ("colbench", "tau2"))]
    keys += [f"env.cache={tmp_path / 'cache'}"] * (name == "research")
    if name == "interview":
        keys.append(f"env.data={write_census(tmp_path)}")
    if name == "alfworld":
        alfworld.require_alfworld()
        keys.append(f"env.data={alfworld.write_game(tmp_path / 'games' / 'train' / 'one').parents[1]}")
    if name in ("tau2", "usergym"):
        variable = f"{name.upper()}_PYTHON"
        keys.append(f"env.python={os.environ.get(variable) or pytest.skip(f'Needs its makers package in {variable}')}")
    return keys


@pytest.mark.parametrize("name", WITHOUT_SITES)
@pytest.mark.slow
def test_it_passes_the_conformance_test(recipe):
    found = here("check", *recipe, "eval.every=0", "--conformance", "--json").json()["conformance"]
    assert found["same_seed"] == "passed" and found["fork"].startswith("passed")


@pytest.mark.usefixtures("_engine")
@pytest.mark.parametrize(
    ("name", "method"),
    [(name, method) for method in METHODS for name in FEWER.get(method, WITHOUT_SITES) if name != "alfworld"],
)
@pytest.mark.slow
def test_each_method_trains_a_step_on_its_own_data_or_is_refused_with_what_is_missing(name, method, recipe, tmp_path):
    keys = [*SHORT, "steps=1", f"credit.method={method}", "credit.fork.replays=1", "loss.entropy_bonus=0.1"]
    result = here("train", *recipe, *keys, *WITHOUT_MODELS, "--out", out := tmp_path / "run", "--debug", "--json")
    if method in OFFERS and name not in OFFERS[method][1]:
        assert result.code == 2 and OFFERS[method][0].format(name) in result.err and not out.exists()
        return
    assert result.json()["failed_episodes"] == 0
    (line,) = metrics(out)
    assert line["grad_norm"] > 0 and line["mismatch_kl"] < 1e-8
    assert method != "fork" or (line["branches"], line["failed_branches"]) == (2 * line["turns"], 0)
    assert method != "tree" or (line["branches"], line["failed_branches"], line["credit_leaves"] >= 1) == (4, 0, True)


@pytest.mark.parametrize("name", LONG_HORIZONS)
@pytest.mark.slow
def test_two_steps_of_self_guide_through_ray(recipe, tmp_path):
    keys = [*SHORT, "steps=2", "credit.method=self_guide", "rollout.history_turns=1", "loss.entropy_bonus=0.1"]
    summary = forked("train", *recipe, *keys, "--out", out := tmp_path / "run", "--json").json()
    assert (summary["episodes"], summary["failed_episodes"]) == (4, 0)
    assert [line["step"] for line in metrics(out) if line["grad_norm"] > 0 and line["mismatch_kl"] < 1e-8] == [1, 2]
    turns = [turn for group in groups(out) for episode in group.episodes for turn in episode.turns]
    assert len(turns) == 8 and all(0 < turn.guidance_tokens < len(turn.action) for turn in turns)


@pytest.mark.parametrize("name", LONG_HORIZONS)
def test_a_forked_episode_continues_exactly_as_the_original_did(recipe):
    async def recorded(episode):
        return Turn(message=original.turns[len(episode.turns)].message)

    loaded = load_recipe(recipe[0], recipe[1:])
    with open_envs(loaded) as first, open_envs(loaded) as second:
        task = first.shares("train", weighted=True)[0].tasks[0]
        original = first.run(
            play_episode("", task, 7, EpisodeContext(), demonstrator("", 0, first.ask), first.ask, 100)
        )
        assert original.success and len(original.turns) > 2
        for turn in (1, len(original.turns) - 1):
            asked, record = Branch(episode=0, turn=turn), RecordedEpisode(task, 7, original)
            branch = second.run(play_branch("", record, asked, EpisodeContext(), recorded, second.ask, 100))
            assert (branch.turns, branch.reward, branch.end) == (original.turns[turn:], original.reward, "finished")
