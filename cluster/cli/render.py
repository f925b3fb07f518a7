"""Formats each command's result as text, for when `--json` is not given."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from counterturn.cluster.console import console
from counterturn.envs.core.images import names_in
from counterturn.envs.core.protocol import Message

Result = dict[str, Any]
Render = Callable[[Result], str]
Emit = Callable[[Result], None]


def _rows(rows: Iterable[tuple[str, object]]) -> str:
    named = [(name.replace("_", " "), value) for name, value in rows]
    width = max(len(name) for name, _ in named)
    return "\n".join(f"  {name:<{width}}  {value}" for name, value in named)


def _messages(messages: Iterable[Message]) -> str:
    lines = (
        line
        for message in messages
        for line in (f"[{message['role']}]", message["content"], *(f"[image {name}]" for name in names_in([message])))
    )
    return _printable("\n".join(lines))


def _printable(text: str) -> str:
    """Escapes control characters, so that text from a data file or a model cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match.group())[1:-1], text)


def plan(result: Result) -> str:
    """Formats the result of `check`: the run's plan, its memory estimates and any live measurements."""
    rows = dict(result)
    rows["methods"] = ", ".join(result["methods"])
    pools = ("placement", "ranks", "replicas", "workers", "sandboxes")
    for key in ("warnings", "memory_gib", "can_run", "forward_path_reason", *pools):
        del rows[key]
    for key in ("parts", "llm"):
        if key in rows:
            rows[key] = ", ".join(f"{name} ({value})" for name, value in rows[key].items())
    for name, pool in result["placement"].items():
        each = " and ".join(f"{pool[key]:g} {key[:3].upper()}" for key in ("gpus", "cpus") if pool[key])
        rows["ranks" if name == "learner" else name] = f"{pool['actors']}{f', each with {each}' if each else ''}"
    rows["forward_path"] = f"{result['forward_path']}: {result['forward_path_reason']}"
    rows |= _memory_rows(result["memory_gib"], on_gpus=result["device"] == "cuda")
    rows |= rows.pop("conformance", {})
    if live := rows.pop("live", None):
        group = live["group"]
        least, most = live["rollout_hours"]
        rows["one group"] = f"{group['seconds']:.1f} s, {group['turns']:.1f} turns, reward {group['reward']:.3g}"
        rows |= {f"tokens of {name}": f"about {tokens:,}" for name, tokens in live["tokens"].items()}
        rows["hours of rollouts"] = f"{least:.2g} if a step's groups play side by side, {most:.2g} if in turn"
    gpus = math.ceil(sum(pool["actors"] * pool["gpus"] for pool in result["placement"].values()))
    needed = f"{gpus} GPU{'s' * (gpus != 1)}"
    verdict = "can run" if result["can_run"] else f"is sound. It needs {needed}, and cannot run on this machine"
    return f"The recipe {verdict}.\n{_rows(rows.items())}"


def _memory_rows(memory: dict[str, float], on_gpus: bool) -> dict[str, str]:
    host = f"; {memory['rank_host']:.2f} more on its host" if memory["rank_host"] else ""
    rows = {
        "memory of a rank": f"up to {memory['rank_peak']:.2f} GiB: {memory['rank_state']:.2f} of weights and "
        f"optimiser, and {memory['rank_activations']:.2f} for a micro-batch{host}",
        "memory of a replica": f"about {memory['replica_weights']:.2f} GiB of weights on each device, and "
        f"{memory['replica_context']:.2f} for each whole context",
    }
    return rows | ({"size of a GPU": f"at least {memory['gpu']:.1f} GiB"} if on_gpus else {})


def status(result: Result) -> str:
    """Formats the result of `status`: a run's step, actor pools, staleness and bottleneck."""
    state = f"{result['state']} ({result['stage']})" if "stage" in result else result["state"]
    rows: list[tuple[str, object]] = [("folder", result["folder"])]
    for name, pool in result["pools"].items():
        states = Counter(actor["state"] for actor in pool["actors"])
        others = "".join(f", {count} {name}" for name, count in states.items() if name != "serving")
        work = f"{pool['turns']} turns, {pool['restarts']} restarts"
        rows.append((name, f"{states['serving']} of {pool['size']} serving{others}; {work}"))
    if result["bottleneck"]:
        spent = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in result["seconds"].items())
        rows += [("lag", result["lag"]), ("bottleneck", f"{result['bottleneck']} (of a step: {spent})")]
    rows += [
        (key, result[key]) for key in ("queue_bytes", "checkpoint", "best_checkpoint", "metrics") if result.get(key)
    ]
    if damage := result.get("damage"):
        rows.append(("damage", _printable(damage)))
    rows += [(f"tokens of {name}", tokens) for name, tokens in result.get("llm_tokens", {}).items()]
    rows += [(f"task {task} set aside", _printable(reason)) for task, reason in result["set_aside"].items()]
    return f"{result['name']}: {state}, step {result['step']} of {result['steps']}.\n{_rows(rows)}"


def scaled(result: Result) -> str:
    """Formats the pool sizes that `scale` asked for."""
    return f"Scaling to {', '.join(f'{name}={size}' for name, size in result.items())}. `status` shows how far it is."


def submitted(result: Result) -> str:
    """Formats a job's status, with the run's summary if the job was followed to its end."""
    head = f"Job {result['job']} of the run {result['name']}: {result['status']}."
    return f"{head}\n{run_summary(result)}" if "model" in result else head


def run_summary(result: Result) -> str:
    """Formats the summary of a `train` or `sft` run."""
    minutes, seconds = divmod(round(result["seconds"]), 60)
    rows = []
    if "eval_success" in result:
        rows.append(("held-out success", f"{result['eval_success_before']:.3f} -> {result['eval_success']:.3f}"))
    if "episodes" in result:
        forfeited = f", {count} forfeited" if (count := result.get("forfeited_episodes")) else ""
        rows.append(("episodes", f"{result['episodes']} played, {result['failed_episodes']} failed{forfeited}"))
    if restarts := [f"{count} of {name}" for name, count in result.get("restarts", {}).items() if count]:
        rows.append(("restarts", ", ".join(restarts)))
    if result.get("set_aside"):
        rows.append(("tasks set aside", ", ".join(map(str, result["set_aside"]))))
    if "loss" in result:
        rows.append(("last loss", f"{result['loss']:.3f}"))
    rows += [("model", result["model"]), ("learning curve", result["curve"])]
    return f"Reached step {result['steps']} in {minutes} min {seconds} s.\n{_rows(rows)}"


def sweep(result: Result) -> str:
    """Formats the state of each run of a sweep."""
    words = {"finished": "finished earlier", "held": "held by another process"}
    lines = (
        f"  {run['name']}: {words.get(run['state'], run['state'])}" + (f". {run['error']}" if "error" in run else "")
        for run in result["runs"]
    )
    return _printable("\n".join(("The sweep's runs:", *lines)))


def comparison(result: Result) -> str:
    """Formats the result of `compare`: a table for each view, and then the notes."""
    groups = result["groups"]
    parts = []
    metric = result["metric"]
    views = [("steps", "by_steps", f"{metric} at"), ("tokens", "by_tokens", f"{metric} at")]
    for axis, view, title in [*views, ("steps", "by_area", f"The area under {metric}, as its mean over")]:
        if budget := result["budgets"][axis]:
            at = ", ".join(f"{spent:,.0f} {axis}" + f" in {name}" * bool(name) for name, spent in budget.items())
            rows = [_compared(label, group, group[view]) for label, group in groups.items()]
            head = ("group", "runs", "mean (95%)", "less the baseline (95%)", "p (Holm)", "")
            parts.append(f"{title} {at}\n{columns([head, *rows])}")
    if reached := [(label, *_reached(group["to_reach"])) for label, group in groups.items() if group["to_reach"]]:
        table = columns([("group", "episodes", "share of the baseline's (95%)", "share of its tokens"), *reached])
        parts.append(f"To reach the baseline's final {metric}\n{table}")
    return _printable("\n\n".join([*parts, "\n".join([f"The baseline is {result['baseline']}.", *result["notes"]])]))


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Formats rows of cells as an indented table with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _compared(label: str, group: Result, view: Result) -> tuple[str, ...]:
    def shown(value: float | None, interval: list[float] | None, form: str) -> str:
        ends = f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
        return "" if value is None else f"{value:{form}}{ends}"

    runs = sum(map(len, group["runs"].values()))
    mean = shown(view["mean"], view["interval"], ".3f")
    row = (label, str(runs), mean, shown(view["difference"], view["difference_interval"], "+.3f"))
    if view["p_holm"] is None:
        return (*row, "", "")
    verdict = ("higher" if view["difference"] > 0 else "lower") if view["significant"] else "not told apart"
    return (*row, f"{view['p_holm']:.2g}", verdict)


def _reached(reach: Result) -> tuple[str, str, str]:
    share, *ends = (
        "not reached" if value is None else f"{value:.2f}"
        for value in (reach["share"], *(reach["share_interval"] or ()))
    )
    return (
        "" if reach["episodes"] is None else f"{reach['episodes']:,}",
        share + f" ({' to '.join(ends)})" * bool(ends),
        "" if reach["tokens_share"] is None else f"{reach['tokens_share']:.2f}",
    )


def evaluation(result: Result) -> str:
    """Formats the result of `eval`: the episode counts, and each mean with its interval if it has one."""

    def shown(name: str) -> str:
        interval = result["intervals"].get(name)
        return f"{result[name]:.3f}" + (f"  (95%: {interval[0]:.3f} to {interval[1]:.3f})" if interval else "")

    head = f"{result['episodes']} episodes of {result['tasks']} tasks"
    head += f", {result['failed']} failed, {result['forfeited']} forfeited, {result['truncated']} truncated"
    means = [name for name, value in result.items() if isinstance(value, float)]
    return f"{head}\n{_rows((name, shown(name)) for name in means)}" if means else head


def outcome(result: Result) -> str:
    """Formats how an episode of `play` ended, in one line."""
    verdict = "Success" if result["success"] else "No success"
    return f"{verdict}: reward {result['reward']:g}, turns {result['turns']}, {result['end']}."


def played(result: Result) -> str:
    """Formats a whole episode of `play`: its messages and how it ended."""
    return f"{_messages(result['messages'])}\n{outcome(result)}"


def ask_person(messages: list[Message]) -> str | None:
    """Shows messages and reads the user's next action from the terminal. Returns None at the end of input."""
    console.print(_messages(messages))
    try:
        return console.input("> ")
    except EOFError:
        return None


def credit(result: Result) -> str:
    """Formats one episode's credit: each turn's advantage and its parts."""
    head = ", ".join(f"{name} {value!r}" for name, value in result.items() if name != "turns")
    turns = (
        f"  turn {number}: "
        + (f"advantage {turn['advantage']:+.4f}" if turn.get("trained", True) else "not trained")
        + "".join(f"  {name} {value:+.4f}" for name, value in turn["parts"].items())
        for number, turn in enumerate(result["turns"], 1)
    )
    return "\n".join((head, *turns))
