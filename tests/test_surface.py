"""What users build on, against its listing in surface.txt. `make surface` writes the listing anew."""

import asyncio
import dataclasses
import enum
import importlib
import inspect
import sys
import typing
from pathlib import Path

import aiohttp
import pytest
import typer
from aiohttp.test_utils import TestClient, TestServer

from counterturn.actors.llm.protocol import Completion
from counterturn.actors.sandbox.llm_gateway import Gateway
from counterturn.cluster.cli.main import app
from counterturn.cluster.config.loader import BUILT_IN, BUILT_IN_MODEL, MODELS
from counterturn.cluster.config.schema import MetricsOptions
from counterturn.cluster.monitoring.prometheus import GAUGES, Exporter
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.server import application
from counterturn.envs.core.llm import HelperLLM

from manual import keys

LISTING = Path(__file__).with_name("surface.txt")
PACKAGES = ("counterturn.envs", "counterturn.envs.support", "counterturn.credit", "counterturn.cluster")
PLUMBING = ("Episode.of", "Episode.shown", "Group.pack", "Group.unpack", "Probe.edited", "Turn.positions")
PLUMBING += ("Turn.routes", "Turn.top_ids", "Turn.top_logprobs", "Turn.written")
"""Members of public classes that only Counterturn uses, and that the manual does not name."""


def signature(function):
    """Without types, whose spelling follows Python's version."""
    own = inspect.signature(function)
    parameters = [parameter.replace(annotation=own.empty) for parameter in own.parameters.values()]
    waits = " async" * inspect.iscoroutinefunction(function)
    return f"{own.replace(parameters=parameters, return_annotation=own.empty)}{waits}"


def is_public(kind, name):
    return not name.startswith("_") and f"{kind.__name__}.{name}" not in PLUMBING


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    places = [own.name for own in fields if own.init and not own.kw_only]
    for own in (own for own in fields if is_public(kind, own.name)):
        place = f" {places.index(own.name)}" if own.name in places else ""
        required = own.default is own.default_factory is dataclasses.MISSING
        default = "" if own.default is dataclasses.MISSING else f" = {own.default!r:.60}"
        yield f"{own.name}: field{place}{' required' * required}{default}"
    for name in set(dir(kind)) - set(dir(Exception)) - {own.name for own in fields}:
        if not is_public(kind, name):
            continue
        if callable(own := getattr(kind, name)):
            yield f"{name}{signature(own)}{' abstract' * getattr(own, '__isabstractmethod__', False)}"
        else:
            yield f"{name}: property" if hasattr(own, "__get__") else f"{name} = {own!r}"


def names():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            own, whole = getattr(package, name), f"{package.__name__}.{name}"
            yield whole + (signature(own) if inspect.isfunction(own) else "")
            if typing.get_origin(own):
                yield from (f"{whole} may be {choice}" for choice in keys.choices_of(own))
            elif inspect.isclass(own):
                yield from (f"{whole}.{member}" for member in members(own))


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield name
        for place, own in enumerate(own for own in command.params if own.param_type_name == "argument"):
            yield f"{name} argument {place} {own.metavar or own.name}{' required' * own.required}"
        for own in (own for own in command.params if own.param_type_name == "option"):
            default = "required" if own.required else "flag" if own.is_flag else f"default {own.default!r}"
            yield f"{name} {' '.join(own.opts + own.secondary_opts)} {default}{f' ${own.envvar}' * bool(own.envvar)}"
        for hint in typing.get_type_hints(inspect.unwrap(command.callback)).values():
            yield from (f"{name} takes {choice}" for choice in (hint if isinstance(hint, enum.EnumType) else ()))


def recipe_keys():
    for heading, _, own in keys.sections():
        section = f"[{heading.strip('# `')}] " if heading.startswith("###") else ""
        yield from filter(None, [section])
        for key in own:
            yield f"{section}{key.name} {key.default}"
            yield from (f"{section}{key.name} may be {choice}" for choice in key.choices)


def built_in():
    yield from (path.stem for path in BUILT_IN.glob("*.toml"))
    yield from (BUILT_IN_MODEL + path.name for path in MODELS.iterdir())


def metrics():
    exporter = Exporter("run")
    exporter.observe(dict.fromkeys(GAUGES, 0))
    for collector in exporter._registry._collector_to_names:  # A scrape shows no label of a series that has not begun.
        (family,) = collector.describe()
        yield f"{family.name} {family.type} {' '.join(collector._labelnames)}"


async def routes():
    """Those that answer. The viewer's others serve its own page, and are not public."""

    async def hello(_):
        return Completion({"role": "assistant", "content": "Hello."}, "stop", 0, 0)

    exporter, gateway = Exporter("run"), Gateway(["llm.user"], hello)
    await gateway.open()
    base = HelperLLM(gateway.connect("", 0, evaluating=False), "user").base_url()
    question = {"messages": [{"role": "user", "content": "Hello."}]}
    page = TestClient(TestServer(application(RunFolder(Path()), "localhost")))
    with exporter.serving(MetricsOptions()):
        async with page, aiohttp.ClientSession() as client:
            answers = {
                "view GET /": await page.get("/"),
                f"train GET /{exporter.address.split('/', 3)[3]}": await client.get(exporter.address),
                "HelperLLM.base_url POST /chat/completions": await client.post(
                    f"{base}/chat/completions", json=question
                ),
            }
    await gateway.close()
    return [route for route, answer in answers.items() if answer.status == 200]


def surface():
    kinds = {"name": names(), "command": commands(), "key": recipe_keys(), "built-in": built_in(), "metric": metrics()}
    kinds["route"] = asyncio.run(routes())
    return {f"{kind} {line}".replace("`", "").strip() for kind, lines in kinds.items() for line in lines}


@pytest.fixture(scope="module")
def now():
    return surface()


@pytest.fixture(scope="module")
def listed():
    return set(LISTING.read_text(encoding="utf-8").splitlines())


def test_nothing_public_is_removed_or_changed(now, listed):
    assert not (gone := sorted(listed - now)), "Users rely on these:\n" + "\n".join(gone)


def test_all_that_is_public_is_listed(now, listed):
    advice = "If these are to stay for good, list them with `make surface`:\n"
    assert not (new := sorted(now - listed)), advice + "\n".join(new)


if __name__ == "__main__":
    before, lines = set(LISTING.read_text(encoding="utf-8").splitlines()), surface()
    LISTING.write_text("".join(f"{line}\n" for line in sorted(lines)), encoding="utf-8")
    for line in sorted(before - lines):
        print(f"No longer holds: {line}", file=sys.stderr)
