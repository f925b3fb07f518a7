"""Run folders written by hand, and the viewer's server on a thread."""

import asyncio
import contextlib
import json
import threading
from pathlib import Path

import tomli_w
from aiohttp import web

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.server import application, listen
from counterturn.envs import Episode, Group, Turn
from counterturn.envs.data.store import write_episodes

STORED = Path(__file__).parents[1] / "stored"


def new_run(path, command="train", model="builtin:starter", parts=(), method="grpo"):
    path.mkdir(parents=True, exist_ok=True)
    env = {"name": "mixture", "parts": {part: {} for part in parts}} if parts else {"name": "akinator"}
    recipe = {"steps": 1000, "model": {"path": model}, "env": env, "credit": {"method": method}}
    (path / "recipe.toml").write_text(tomli_w.dumps(recipe))
    (path / "run.json").write_text(json.dumps({"format": 1, "command": command}))
    return RunFolder(path)


def turn(text, observation=None, **fields):
    answer = [] if observation is None else [{"role": "user", "content": observation}]
    return Turn(**{"message": {"role": "assistant", "content": text}, "observation": answer} | fields)


def episode(*turns, prompt="Go.", **fields):
    return Episode(prompt=[{"role": "user", "content": prompt}], turns=list(turns), **fields)


def group(*episodes, credits=None, **fields):
    """With its credit, which is 0 unless given."""
    zeros = [[{"advantage": 0.0, "parts": {}} for _ in own.turns if own.end != "failed"] for own in episodes]
    return Group(episodes=list(episodes), **fields), credits or zeros


def add_step(run, step, *groups, **line):
    write_episodes(run.episode_file(step, 0), step, groups)
    played = [own for whole, _ in groups for own in whole.episodes]
    counts = {"episodes": len(played), "failed_episodes": sum(own.end == "failed" for own in played)}
    run.record({"step": step, "reward": step / 10} | counts | line)


def mixed_run(path):
    """Three steps of two parts, with every outcome. Each episode's last action names its place."""
    run = new_run(path, parts=("maze", "quiz"))
    for step in (1, 2, 3):
        maze = group(
            episode(turn("left", 'A "Wall".\nÉcho'), turn(f"won {step}"), success=True, reward=1.0),
            episode(turn(f"lost {step}", guidance="Think twice")),
            id=2 * step,
            part="maze",
        )
        quiz = group(
            episode(turn(f"slow {step}"), end="truncated", cause="Out of turns"),
            episode(turn(f"broke {step}"), end="failed", cause="The sandbox died"),
            id=2**60 + step,
            part="quiz",
        )
        add_step(run, step, maze, quiz)
    return run


FILTERS = [
    ({"step": "2"}, [(2, 0), (2, 1), (2, 0), (2, 1)]),
    ({"step": "1-2", "outcome": "success"}, [(2, 0), (1, 0)]),
    ({"step": "3", "outcome": "no-success"}, [(3, 1), (3, 0)]),
    ({"step": "3", "outcome": "truncated"}, [(3, 0)]),
    ({"part": "quiz", "text": "E 2"}, [(2, 1)]),
    ({"part": "maze", "outcome": "failed"}, []),
    ({"step": "1", "text": '"wall".'}, [(1, 0)]),
    ({"step": "1", "text": "écho"}, [(1, 0)]),
    ({"step": "1", "text": "twice"}, [(1, 1)]),
    ({"step": "1", "text": "sandbox"}, [(1, 1)]),
    ({"text": "content"}, []),
    ({"step": "3, 1", "outcome": "success"}, [(3, 0), (1, 0)]),
    ({"step": "1,2-3,", "outcome": "truncated", "task": "0"}, [(3, 0), (2, 0), (1, 0)]),
    ({"task": "1"}, []),
    ({"step": "1", "text": "go.", "part": "maze"}, [(1, 0), (1, 1)]),
    ({"text": "go.", "within": "turns"}, []),
    ({"text": "wall", "within": "actions"}, []),
    ({"step": "2", "text": "wall", "within": "observations"}, [(2, 0)]),
]
"""The step and episode of what each finds in `mixed_run`."""


@contextlib.contextmanager
def viewing(run):
    """Gives the URL."""
    loop, runner = asyncio.new_event_loop(), web.AppRunner(application(run, "127.0.0.1"), shutdown_timeout=1)
    listener, url = listen("127.0.0.1", 0)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
        asyncio.run_coroutine_threadsafe(web.SockSite(runner, listener).start(), loop).result()
        yield url
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
