"""Tests ScienceWorld on its real simulator."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest import mock

import psutil
import pytest

from counterturn.envs.benchmarks.scienceworld import engine, jvm
from counterturn.envs.benchmarks.scienceworld.game import ScienceWorld
from counterturn.envs.benchmarks.scienceworld.tasks import TASKS, VARIATIONS
from counterturn.envs.core.errors import InputError, RunError

from support.commands import here, survivors

pytestmark = pytest.mark.slow

PLANT, LIFESPAN, BOIL = (TASKS.index((name, 0)) for name in ("find-plant", "lifespan-longest-lived", "boil"))
FIVE = [
    ("find-plant", 0),
    ("find-non-living-thing", 230),
    ("power-component", 0),
    ("lifespan-longest-lived", 70),
    ("chemistry-mix-paint-secondary-color", 1),
]
TO_THE_PLANTS = ["open door to greenhouse", "go to greenhouse"]
CHANCY = ["open door", "1", "teleport to greenhouse", "open bee hive", "wait", "look around", "look at flower", "0"]
"""These commands cover numbered choices, bees that wander, and things that grow."""

REPLAY = """
import json
from counterturn.envs.benchmarks.scienceworld.game import ScienceWorld
task, commands = json.loads(input())
game = ScienceWorld(simplifications=["teleportAction"])
start = game.reset(task, 0)
steps = [vars(game.step({"content": command})) for command in commands]
print(json.dumps([start.messages, steps]), flush=True)
input()
"""


@pytest.fixture(scope="module", autouse=True)
def _java():
    if not shutil.which("java"):
        pytest.skip("Java is not installed.")


@pytest.fixture(scope="module")
def warm(_java):
    """Keeps the JVM alive from one test to the next."""
    with closing(ScienceWorld()) as environment:
        environment.reset(PLANT, 0)
        yield environment


@pytest.fixture
def game(warm):
    with closing(ScienceWorld()) as environment:
        yield environment


@pytest.fixture(scope="module")
def stock(_java):
    """Returns five gold paths with their observations and scores, and the splits, from the upstream wrapper."""
    from scienceworld import ScienceWorldEnv

    # With identity hashes, the wrapper's own runs would differ from each other.
    fixed = f"{os.environ['JAVA_TOOL_OPTIONS']} -XX:+UnlockExperimentalVMOptions -XX:hashCode=2"
    with mock.patch.dict(os.environ, JAVA_TOOL_OPTIONS=fixed):
        wrapper, paths, splits = ScienceWorldEnv(), {}, {}
    with wrapper._gateway.java_process as process, ExitStack() as stack:
        stack.callback(process.kill)
        for name, variation in FIVE:
            wrapper.load(name, variation, "", generateGoldPath=True)
            wrapper.server.step("look around")
            commands = wrapper.get_gold_action_sequence()
            paths[name] = [(command, wrapper.server.step(command), wrapper.server.getScore()) for command in commands]
        for name in wrapper.task_names:
            getattr(wrapper.server, "taskStr_$eq")(name)  # Loading each would take long.
            parts = (
                wrapper.server.getVariationsTrain(),
                wrapper.server.getVariationsDev(),
                wrapper.server.getVariationsTest(),
            )
            splits[name] = [json.loads(part.toString()) for part in parts]
        wrapper._gateway.shutdown()
    wrapper.close = lambda: None  # Its finalizer would write to the process.
    return paths, splits


@pytest.fixture
def play(tmp_path, warm):
    def played(actions, *keys, task=PLANT):
        (path := tmp_path / "actions.json").write_text(json.dumps(actions))
        return here("play", "scienceworld", *keys, "--task", task, "--actions", path, "--json").json()

    return played


def say(game, text):
    return game.step({"role": "assistant", "content": text})


def jvms(parent=None):
    return [child for child in psutil.Process(parent).children() if child.name() == "java"]


def heap():
    java = engine._shared._engine.jvm.classes
    for _ in range(4):  # Only each fourth collection leaves no garbage behind.
        java.System.gc()
    runtime = java.Runtime.getRuntime()
    return runtime.totalMemory() - runtime.freeMemory()


def test_the_jvm_is_on_loopback_and_ends_with_its_last_user(monkeypatch):
    monkeypatch.setattr(engine, "_shared", engine.SharedEngine())
    others, threads = set(jvms()), set(threading.enumerate())
    with closing(ScienceWorld()) as first, closing(ScienceWorld()) as second:
        assert set(jvms()) == others
        first.reset(PLANT, 0), second.reset(PLANT, 0)
        (jvm,) = set(jvms()) - others
        addresses = {
            end.ip for connection in jvm.net_connections() for end in (connection.laddr, connection.raddr) if end
        }
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
        first.close()
        assert say(second, TO_THE_PLANTS[0]).observation[0]["content"] == "The door is now open."
    assert not jvm.is_running() and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(("name", "variation"), FIVE)
def test_the_benchmarks_gold_path_scores_100(name, variation, stock, play):
    path = stock[0][name]
    result = play([command for command, _, _ in path], task=TASKS.index((name, variation)))
    assert (result["success"], result["reward"], result["end"]) == (True, 1, "finished")
    assert result["turns"] == [score for _, _, score in path].index(1) + 1
    assert [message["content"] for message in result["messages"][3::2]] == [
        text for _, text, _ in path[: result["turns"]]
    ]


def test_the_splits_are_the_official_ones(stock):
    assert list(stock[1]) == list(VARIATIONS)
    ours = ScienceWorld().tasks("train"), ScienceWorld(test_set="dev").tasks("test"), ScienceWorld().tasks("test")
    for index, tasks in enumerate(ours):
        assert [TASKS[number] for number in tasks] == [
            (name, number) for name, sets in stock[1].items() for number in sets[index]
        ]
    assert ScienceWorld(task_types=["find-plant"]).tasks("train") == list(range(PLANT, PLANT + 150))


@pytest.mark.parametrize("reward", ["success", "score"])
def test_a_wrong_focus_ends_the_episode_and_takes_back_what_it_had_earned(reward, play):
    result = play([*TO_THE_PLANTS, "focus on air", "focus on adult cherry tree"], f"env.reward={reward}")
    assert (result["success"], result["reward"], result["end"], result["turns"]) == (False, 0, "finished", 3)


def test_a_part_of_the_score_is_no_success(play, game):
    actions = [*TO_THE_PLANTS, "focus on adult cherry tree"]
    game.reset(PLANT, 0)
    score = [say(game, action) for action in actions][-1].info["score"]
    assert 0 < score < 100
    for reward, earned in (("success", 0), ("score", score / 100)):
        result = play(actions, f"env.reward={reward}")
        assert (result["success"], result["reward"], result["end"]) == (False, pytest.approx(earned), "truncated")


@pytest.mark.parametrize("score", [40, 99, -100])
def test_a_task_that_the_engine_calls_completed_is_no_success_below_100(score, game):
    game.reset(PLANT, 0)
    with mock.patch.object(engine.World, "step", return_value=engine.Answer("", score, True, False, "")):
        step = say(game, "wait")
    assert (step.done, step.success, step.reward) == (True, False, 0)


def test_the_demonstrator_wins_even_after_nonsense(game):
    game.reset(LIFESPAN, 0)
    for text in ("", None, ":", "x " * 50_000, "a\0b\\n\r", "\ud800 😀", "-1", "<think>focus on air"):
        step = say(game, text)
        assert step.observation[0]["content"] and not step.done and not step.metrics["understood"]
    assert any(say(game, game.demonstrate([], 0)).success for _ in range(20))


def test_a_state_is_the_same_however_it_was_reached(game):
    game.reset(PLANT, 0)
    commands = ["inventory", *["open door to kitchen", "close door to kitchen"] * 2, "wait1", "open door"]
    start, opened, shut, opened_again, shut_again, later, asked = (
        say(game, command).info["state"] for command in commands
    )
    assert opened == opened_again and shut == shut_again == later
    assert len({start, opened, shut, asked}) == 4, "The first open door is a subgoal."


def test_a_command_that_crashes_the_simulator_is_undone(game):
    game.reset(PLANT, 0)
    before = say(game, TO_THE_PLANTS[0])
    game._simulator._world._agent.setErrorState("An exception")
    step = say(game, TO_THE_PLANTS[1])
    assert (step.done, step.reward, step.info, step.metrics["crashed"]) == (False, 0, before.info, 1)
    assert say(game, TO_THE_PLANTS[1]).observation[0]["content"] == "You move to the greenhouse."


def test_dozens_of_episodes_in_lockstep_share_one_jvm_and_leave_nothing_in_it(warm):
    count, commands = 24, ["teleport to kitchen", "open door", "0"]
    barrier, before = threading.Barrier(count, timeout=600), heap()

    def episode(index):
        with closing(ScienceWorld(simplifications=["teleportAction"] * (index % 2))) as environment:
            seen = [environment.reset((PLANT, BOIL)[index % 2], 0)]
            for command in commands:
                barrier.wait()
                seen.append(say(environment, command))
            if barrier.wait() == 0:
                assert len(jvms()) == 1 and heap() - before < count * 2**22
            barrier.wait()
            return seen

    with ThreadPoolExecutor(count) as pool:
        episodes = list(pool.map(episode, range(count)))
    assert episodes == episodes[:2] * (count // 2)
    assert [episode[1].metrics["understood"] for episode in episodes[:2]] == [0, 1]
    assert heap() - before < 2**21


def test_a_replay_is_exact_on_another_jvm_which_ends_with_its_parent(game):
    task = TASKS.index(("grow-fruit", 3))
    with closing(ScienceWorld(simplifications=["teleportAction"])) as environment:
        start, steps = environment.reset(task, 0), []
        game.reset(task, 0)
        for command in CHANCY:
            steps.append(vars(say(environment, command)))
            say(game, "wait1")
    with subprocess.Popen([sys.executable, "-c", REPLAY], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        os.write(other.stdin.fileno(), f"{json.dumps([task, CHANCY])}\n".encode())
        replayed, (java,) = json.loads(other.stdout.readline()), jvms(other.pid)
        other.kill()
    assert survivors([java], seconds=120) == []
    assert replayed == [start.messages, steps]


def test_an_episode_goes_on_after_its_jvm_was_killed(game):
    game.reset(PLANT, 0)
    say(game, TO_THE_PLANTS[0])
    process = engine._shared._engine.jvm._process
    process.kill(), process.wait()
    assert say(game, TO_THE_PLANTS[1]).observation[0]["content"] == "You move to the greenhouse."


def test_a_jvm_that_dies_in_a_command_is_the_policys_doing_only_if_the_next_dies_there_too(game, monkeypatch):
    def deadly(world, command):
        if command in deaths:
            deaths.remove(command)
            process = world.engine.jvm._process
            process.kill(), process.wait()
        return unharmed(world, command)

    game.reset(PLANT, 0)
    deaths, unharmed = [TO_THE_PLANTS[0], "explode", "explode"], engine.World.step
    monkeypatch.setattr(engine.World, "step", deadly)
    assert say(game, TO_THE_PLANTS[0]).metrics == {"understood": 1, "crashed": 0}
    undone = say(game, "explode")
    assert (undone.observation[0]["content"], undone.done, deaths) == (engine.UNDONE, False, [])
    assert say(game, TO_THE_PLANTS[1]).observation[0]["content"] == "You move to the greenhouse."

    deaths.append("look around")
    monkeypatch.setattr(jvm, "OPTIONS", ("-XX:+NoSuchOption",))
    with pytest.raises(RunError, match="Java did not start"):
        say(game, "look around")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["env.task_types=boill"], "Did you mean boil?"),
        (["env.simplifications=fly"], "teleportAction"),
        (["env.simplifications=easy,openDoors"], "alone"),
        (["env.simplifications=noElectricalAction", "env.task_types=power-component"], "cannot be won"),
    ],
)
def test_a_wrong_key_is_refused(keys, words):
    result = here("play", "scienceworld", *keys, "--task", 0)
    assert result.code == 2 and words in result.err


def test_a_missing_package_or_java_says_what_to_install(monkeypatch, tmp_path):
    missing = mock.patch("importlib.metadata.distribution", side_effect=importlib.metadata.PackageNotFoundError)
    with missing, pytest.raises(InputError, match=r"counterturn\[scienceworld\]"):
        ScienceWorld()
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(InputError, match="default-jre-headless"):
        ScienceWorld()


def test_a_java_that_does_not_start_is_quoted(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:+NoSuchOption")
    with pytest.raises(RunError, match="NoSuchOption"):
        engine.Jvm()
