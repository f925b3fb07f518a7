"""Each command's result in words, for when `--json` is not given."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from counterturn.cluster.display import console
from counterturn.envs.protocol import Message

Result = dict[str, Any]
Render = Callable[[Result], str]
Emit = Callable[[Result], None]


def _rows(rows: Iterable[tuple[str, object]]) -> str:
    named = [(name.replace("_", " "), value) for name, value in rows]
    width = max(len(name) for name, _ in named)
    return "\n".join(f"  {name:<{width}}  {value}" for name, value in named)


def _messages(messages: Iterable[Message]) -> str:
    """Control characters are shown as escapes, so that a table's or a model's text cannot steer the terminal."""
    text = "\n".join(f"[{message['role']}]\n{message['content']}" for message in messages)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match.group())[1:-1], text)


def plan(result: Result) -> str:
    rows = result | {"methods": ", ".join(result["methods"])}
    return f"The recipe can run.\n{_rows(row for row in rows.items() if row[0] != 'warnings')}"


def run_summary(result: Result) -> str:
    minutes, seconds = divmod(round(result["seconds"]), 60)
    rows = []
    if "eval_success" in result:
        rows.append(("held-out success", f"{result['eval_success_before']:.3f} -> {result['eval_success']:.3f}"))
    if "episodes" in result:
        rows.append(("episodes", f"{result['episodes']} played, {result['failed_episodes']} failed"))
    if "loss" in result:
        rows.append(("last loss", f"{result['loss']:.3f}"))
    rows += [("model", result["model"]), ("learning curve", result["curve"])]
    return f"Reached step {result['steps']} in {minutes} min {seconds} s.\n{_rows(rows)}"


def evaluation(result: Result) -> str:
    def shown(name: str) -> str:
        interval = result["intervals"].get(name)
        return f"{result[name]:.3f}" + (f"  (95%: {interval[0]:.3f} to {interval[1]:.3f})" if interval else "")

    head = f"{result['episodes']} episodes of {result['tasks']} tasks"
    head += f", {result['failed']} failed, {result['truncated']} truncated"
    means = [name for name, value in result.items() if isinstance(value, float)]
    return f"{head}\n{_rows((name, shown(name)) for name in means)}" if means else head


def outcome(result: Result) -> str:
    verdict = "Success" if result["success"] else "No success"
    return f"{verdict}: reward {result['reward']:g}, turns {result['turns']}, {result['end']}."


def played(result: Result) -> str:
    return f"{_messages(result['messages'])}\n{outcome(result)}"


def ask_person(messages: list[Message]) -> str | None:
    console.print(_messages(messages))
    try:
        return console.input("> ")
    except EOFError:
        return None


def credit(result: Result) -> str:
    head = ", ".join(f"{name} {value!r}" for name, value in result.items() if name != "turns")
    turns = (
        f"  turn {number}: advantage {turn['advantage']:+.4f}"
        + "".join(f"  {name} {value:+.4f}" for name, value in turn["parts"].items())
        for number, turn in enumerate(result["turns"], 1)
    )
    return "\n".join((head, *turns))
