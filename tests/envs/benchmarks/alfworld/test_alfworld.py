"""Tests ALFWorld on its real engine."""

import importlib.util
import json
import os
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from counterturn.envs.benchmarks.alfworld.game import AlfWorld
from counterturn.envs.core.errors import InputError

from support.alfworld import DATA, play, require_alfworld, winning_plans, write_game

LAMP, BOTTLE, SOAP, TWO_SOAPS = 0, 1, 2, 5
"""These tasks are in small rooms, which load fastest."""

STOCK = """
import json, sys, textworld
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
path, commands = json.load(sys.stdin)
game = textworld.start(path, textworld.EnvInfos(won=True, admissible_commands=True), wrappers=[AlfredDemangler()])
states = [game.reset()] + [game.step(command)[0] for command in commands]

from counterturn.envs.benchmarks.alfworld.engine import _view
print(json.dumps([[state.feedback, state.admissible_commands, _view(state).state] for state in states]))
"""

CHURN = """
import gc, json, sys, threading, psutil
from pathlib import Path
from counterturn.envs.benchmarks.alfworld.game import AlfWorld
data, task, process = Path(sys.argv[1]), int(sys.argv[2]), psutil.Process()
game = AlfWorld(data=data)
for resets in (3, 10):
    for _ in range(resets):
        game.reset(task, 0)
        game.step({"role": "assistant", "content": "go to countertop 1"})
    other = AlfWorld(data=data)
    other.reset(task, 0)
    other.close()
    gc.collect()
    copies = Path("/proc/self/maps").read_text().count("libdownward")
    handles = [copies, process.num_fds(), threading.active_count(), len(process.children())]
    print(json.dumps({"handles": handles, "memory": process.memory_info().rss, "objects": len(gc.get_objects())}))
"""


@pytest.fixture(autouse=True)
def _installed():
    require_alfworld()


@pytest.fixture
def game():
    with closing(AlfWorld(data=DATA)) as environment:
        yield environment


def say(game, text):
    return game.step({"role": "assistant", "content": text})


def replay(game, task, commands):
    return game.reset(task, 0), [say(game, command) for command in commands]


def wander(game, task, turns):
    """Draws random commands from the lists that are shown, most of which change something."""
    rng, start, commands, steps = random.Random(task), game.reset(task, 0), [], []
    for _ in range(turns):
        shown = (steps[-1].observation if steps else start.messages)[-1]["content"]
        listed = shown.rpartition("Commands: ")[2].split(", ")
        verbs = sorted({command.split()[0] for command in listed})
        (verb,) = rng.choices(verbs, [1 if name in ("look", "inventory", "examine") else 6 for name in verbs])
        commands.append(rng.choice([command for command in listed if command.startswith(verb)]))
        steps.append(say(game, commands[-1]))
        assert not steps[-1].done
    return commands, (start, steps)


def demonstration(game):
    actions = []
    for _ in range(30):
        actions.append(game.demonstrate([], 0))
        if (step := say(game, actions[-1])).done:
            break
    assert step.success
    return actions


@pytest.mark.parametrize("task", range(6))
def test_each_plan_wins_through_play(tmp_path, task):
    plan = winning_plans()[task][1]
    actions = [f"Let me see.\nAction: {command.capitalize()}" for command in plan] if task % 2 else plan
    episode = play(tmp_path, actions, f"env.data={DATA}", task=task).json()
    assert (episode["success"], episode["reward"], episode["turns"], episode["end"]) == (True, 1, len(plan), "finished")
    assert "Your task is to:" in episode["messages"][1]["content"]


def test_a_plan_short_of_its_last_command_earns_nothing(tmp_path):
    episode = play(tmp_path, winning_plans()[BOTTLE][1][:-1], f"env.data={DATA}", task=BOTTLE).json()
    assert (episode["success"], episode["reward"], episode["end"]) == (False, 0, "truncated")


def test_each_version_of_the_data_is_won_with_its_own_verb(tmp_path):
    path, plan = winning_plans()[BOTTLE]
    logic = Path(importlib.util.find_spec("alfworld").origin).with_name("data")  # What 2.1.2's games were made from.
    goal = re.search(r"Your task is to: (.*)\.", json.loads(path.read_text())["grammar"])[1]
    grammar = (logic / "alfred.twl2").read_text().replace("UNKNOWN GOAL", goal)
    write_game(tmp_path / "2.1.1", BOTTLE)
    write_game(tmp_path / "2.1.2", BOTTLE, grammar=grammar, pddl_domain=(logic / "alfred.pddl").read_text())
    put, move = "put spraybottle 2 in/on garbagecan 1", "move spraybottle 2 to garbagecan 1"
    with closing(AlfWorld(data=tmp_path)) as game:
        for task, (right, wrong) in enumerate([(put, move), (move, put)]):
            *_, refused, won = replay(game, task, [*plan[:-1], wrong, right])[1]
            shown = refused.observation[0]["content"]
            assert shown.startswith("Nothing happens.") and right in shown and wrong not in shown
            assert (refused.done, won.success, won.reward) == (False, True, 1)
            game.reset(task, 0)
            assert demonstration(game)[-1].split()[1] == right.split()[0]


def test_a_replay_is_the_same_on_a_used_instance_and_on_the_unchanged_engine_in_another_process(game, tmp_path):
    commands, (start, steps) = wander(game, SOAP, 50)
    assert {"go", "take", "put", "open", "look"} <= {command.split()[0] for command in commands}
    with closing(AlfWorld(data=DATA)) as other:
        wander(other, LAMP, 5)
        assert replay(other, SOAP, commands) == (start, steps)

    stock = subprocess.run(
        [sys.executable, "-c", STOCK],
        input=json.dumps([str(winning_plans()[SOAP][0]), commands]),
        env=os.environ | {"PYTHONHASHSEED": "7", "ALFWORLD_DATA": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    expected = json.loads(stock.stdout)
    shown = [start.messages[-1]["content"], *(step.observation[0]["content"] for step in steps)]
    assert shown == [f"{text}\n\nCommands: {', '.join(listed)}" for text, listed, _ in expected]
    assert [step.info["state"] for step in steps] == [state for *_, state in expected[1:]]


def test_the_state_follows_the_world_and_not_the_way_there(game):
    labelled = [
        ("go to drawer 4", "shut"),
        ("look", "shut"),
        ("examine drawer 4", "shut"),
        ("dance", "shut"),
        ("open drawer 4", "open"),
        ("close drawer 4", "shut"),
        ("go to bathtubbasin 1", "tub"),
        ("take soapbar 1 from bathtubbasin 1", "tub with soap"),
        ("go to sinkbasin 2", "sink with soap"),
        ("clean soapbar 1 with sinkbasin 2", "sink with clean soap"),
        ("go to bathtubbasin 1", "tub with clean soap"),
        ("go to sinkbasin 2", "sink with clean soap"),
    ]
    commands, labels = zip(*labelled, strict=True)
    states = [step.info["state"] for step in replay(game, SOAP, commands)[1]]
    assert list(map(states.index, states)) == list(map(labels.index, labels))


def test_any_text_gets_an_answer_and_changes_nothing(game):
    before = replay(game, BOTTLE, ["go to countertop 1"])[1][0]
    for text in ["", None, "\0", "\n\n", "Action:", "行く \ud800", "go to " * 100_000, "#intro# {o}", "look; look"]:
        step = say(game, text)
        assert step.observation[0]["content"].startswith("Nothing happens.")
        assert (step.info, step.reward, step.done, step.metrics) == (before.info, 0, False, {"admissible": 0})
    assert before.metrics == {"admissible": 1}


@pytest.mark.parametrize("task", range(6))
def test_the_demonstrator_wins_from_the_start_and_from_wherever_others_left_off(game, task):
    game.reset(task, 0)
    assert len(demonstration(game)) <= len(winning_plans()[task][1]) + 1
    wander(game, task, 20)
    demonstration(game)


@pytest.mark.parametrize(
    ("task", "commands", "expected"),
    [
        (SOAP, ["go to bathtubbasin 1", "take soapbar 1 from bathtubbasin 1", "go to sinkbasin 2"], "clean soapbar 1"),
        (BOTTLE, ["go to toilet 1", "take soapbottle 1 from toilet 1"], "put soapbottle 1"),
    ],
)
def test_the_demonstrator_keeps_what_is_wanted_and_puts_down_what_is_not(game, task, commands, expected):
    assert all(step.metrics["admissible"] for step in replay(game, task, commands)[1])
    assert demonstration(game)[0].startswith(f"Action: {expected}")


def test_the_demonstrator_names_a_game_whose_goal_is_not_one_of_alfworlds(tmp_path):
    problem = json.loads(winning_plans()[BOTTLE][0].read_text())["pddl_problem"]
    problem = problem.partition("(:goal")[0] + "(:goal (exists (?r - receptacle) (opened ?r))))"
    with closing(AlfWorld(data=write_game(tmp_path / "game", BOTTLE, pddl_problem=problem))) as game:
        game.reset(0, 0)
        with pytest.raises(InputError, match=r"no way to win .*game\.tw-pddl"):
            game.demonstrate([], 0)


def test_instances_on_threads_play_as_they_do_alone(game):
    tasks = [LAMP, BOTTLE, SOAP, TWO_SOAPS, BOTTLE, SOAP]
    plans, together = [plan for _, plan in winning_plans()], threading.Barrier(len(tasks))
    argv, stdout = sys.argv, sys.stdout

    def played(task):
        with closing(AlfWorld(data=DATA)) as environment:
            together.wait(60)
            return replay(environment, task, plans[task])

    with ThreadPoolExecutor(len(tasks)) as pool:
        episodes = dict(enumerate(pool.map(played, tasks)))
    alone = {task: replay(game, task, plans[task]) for task in set(tasks)}
    assert all(episodes[index] == alone[task] and alone[task][1][-1].success for index, task in enumerate(tasks))
    assert sys.argv is argv and sys.stdout is stdout


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc")
def test_resets_and_closed_instances_leave_nothing_behind():
    """Runs in a process of its own, whose memory no other test has used."""
    done = subprocess.run([sys.executable, "-c", CHURN, DATA, str(BOTTLE)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = map(json.loads, done.stdout.splitlines())
    assert after["handles"] == before["handles"]
    assert after["memory"] - before["memory"] < 4 * 2**20 and after["objects"] - before["objects"] < 1000


def test_a_process_outlives_many_closed_engines():
    code = "from counterturn.envs.benchmarks.alfworld.engine import Engine\nfor _ in range(40): Engine().close()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_facts_and_arguments_of_the_process_outlast_no_game(tmp_path):
    problem = json.loads(winning_plans()[BOTTLE][0].read_text())["pddl_problem"]
    write_game(tmp_path / "a", BOTTLE, pddl_problem=problem.replace("Plunger_bar_", "Keepsake_bar_"))
    write_game(tmp_path / "b", BOTTLE)
    argv = sys.argv
    with closing(AlfWorld(data=tmp_path)) as game:
        game.reset(0, 0)
        interned = importlib.import_module("mementos.core")._memento_cache
        assert "keepsake" in str(interned) and sys.argv is argv
        game.reset(1, 0)
        assert "keepsake" not in str(interned)
