"""Tests the parts of the WebArena adapter that need no upstream package and no browser."""

import json
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.envs import InputError
from counterturn.envs.benchmarks.webarena import package
from counterturn.envs.benchmarks.webarena.actions import FORMS, read_action
from counterturn.envs.benchmarks.webarena.browser import ActionResult, View
from counterturn.envs.benchmarks.webarena.game import WebArena, lists_candidates
from counterturn.envs.benchmarks.webarena.sites import NAMES, Sites
from counterturn.envs.benchmarks.webarena.tasks import CHECKS, read_tasks

from support.learning import assistant
from support.webarena import stop, task, write_tasks

REAL = Path(__file__).parents[5] / "shared" / "data" / "webarena" / "test.raw.json"
URLS = {name: f"http://127.0.0.1:{7000 + number}" for number, name in enumerate(NAMES)}
"""Nothing here connects to these URLs."""
PRICE = task(reference_answers={"exact_match": "42"})


@pytest.fixture
def real():
    return REAL if REAL.exists() else stop(f"The real tasks are not at {REAL}")


@pytest.fixture
def build(monkeypatch, tmp_path):
    monkeypatch.setattr(package, "source", lambda: write_tasks(tmp_path / "test.raw.json", [PRICE]).parent)
    monkeypatch.setattr(package, "require_tokenizer", lambda: None)
    return lambda **keys: WebArena(**{"chromium": sys.executable} | keys)


def test_all_the_real_tasks_are_read_and_get_their_addresses(real):
    tasks = read_tasks(real)
    assert [entry.id for entry in tasks] == list(range(812))
    assert (sum(entry.judged for entry in tasks), sum(entry.tokenized for entry in tasks)) == (118, 31)
    assert Counter(check for entry in tasks for check in entry.checks)["program_html"] == 411
    configs = [entry.config(Sites(URLS)) for entry in tasks]
    assert configs[0]["start_url"] == URLS["shopping_admin"]
    assert all(Sites(URLS).holds(url) for config in configs for url in config["start_url"].split(" |AND| "))


def test_the_tasks_are_those_of_the_named_sites_and_no_template_is_in_both_splits(real, build):
    assert build(data=real, checks=CHECKS, reddit=URLS["reddit"]).task_count() == 106
    assert build(data=real, checks=CHECKS, reddit=URLS["reddit"], gitlab=URLS["gitlab"]).task_count() == 106 + 180 + 18
    everything, tasks = build(data=real, checks=CHECKS, **URLS), read_tasks(real)
    train, test = ({tasks[number].template for number in everything.tasks(split)} for split in ("train", "test"))
    assert not train & test and len(train) + len(test) == 190 and 25 < len(test) < 55
    assert everything.helper_roles() == ("judge",) and build(shopping=URLS["shopping"]).helper_roles() == ()


def test_by_default_no_task_is_scored_by_the_state_that_episodes_share(real, build):
    assert build(data=real, **URLS).task_count() == 812 - 411


def test_a_list_of_candidates_wins_no_real_task_and_the_reference_answers_are_no_lists(real):
    tasks = [
        entry for entry in json.loads(real.read_text()) if "must_include" in (entry["eval"]["reference_answers"] or {})
    ]
    references = [part for entry in tasks for part in entry["eval"]["reference_answers"]["must_include"]]
    everything = ", ".join([*map(str, range(1000)), *references])
    refused = []
    for entry in tasks:
        gold, written = (
            entry["eval"]["reference_answers"]["must_include"],
            entry["eval"]["reference_answer_raw_annotation"],
        )
        assert not lists_candidates(", ".join(gold), entry)
        assert lists_candidates(everything, entry)
        assert gold not in (["Yes"], ["No"]) or lists_candidates("yes no", entry)
        if all(part.lower() in written.lower() for part in gold) and lists_candidates(written, entry):
            refused.append(written)
    # In these the authors ran two words together.
    assert refused == ["GoldfishGoldfish, Roxanne Brandon Coffey", "Bob in Vegas, RemyRRemyR", "DryUneven color"]


@pytest.mark.parametrize(
    ("answer", "allow_lists", "reward"), [("It is 42.", False, 1), ("41 42 43", False, 0), ("41 42 43", True, 1)]
)
def test_a_list_earns_nothing_and_the_benchmarks_verdict_is_reported(build, tmp_path, answer, allow_lists, reward):
    data = write_tasks(tmp_path / "own.json", [task(reference_answers={"must_include": ["42"]})])
    environment, view = build(data=data, allow_lists=allow_lists, **URLS), View(URLS["shopping"], [], "")
    environment._browser = SimpleNamespace(open=lambda *_: view, act=lambda _: ActionResult(view, 1.0, True, False))
    environment.reset(0, 0)
    step = environment.step(assistant(f'Action: send_msg_to_user("{answer}")'))
    assert (step.reward, step.success, step.metrics["benchmark_score"]) == (reward, reward, 1)


def test_a_missing_package_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(InputError, match=r"pip install browsergym-webarena.*env\.python"):
        WebArena(**URLS)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"shopping": ""}, "at least one site"),
        ({"shopping": "127.0.0.1:7000"}, "env.shopping must be of the form"),
        ({"shopping": "http://me:secret@127.0.0.1"}, "no password"),
        ({"shopping": "http://*"}, "plain address"),
        ({"assets": ("http://localhost, EXCLUDE *",)}, "env.assets"),
        ({"shopping": "", "reddit": URLS["reddit"]}, "None of the 1 tasks needs only reddit"),
        ({"checks": ("url_mach",)}, "Did you mean url_match"),
        ({"chromium": "no-such-browser"}, "Install Chromium"),
        ({"max_steps": 0}, "env.max_steps"),
        ({"data": Path("gone.json")}, "No such file"),
    ],
)
def test_a_bad_key_is_refused(build, keys, words):
    with pytest.raises(InputError, match=words):
        build(**{"shopping": URLS["shopping"]} | keys)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({}, "not a list of tasks"),
        ([PRICE, {}], "entry 2, has no field 'eval'"),
        ([7], "wrong type"),
        ([PRICE | {"sites": ["shoping"]}], "Did you mean shopping"),
        ([task()], "nothing to compare"),  # These would pay for anything.
        ([task(program_html=[])], "nothing to compare"),
        ([task(reference_answers={"must_include": []})], "nothing to compare"),
        ([task(reference_answers={"must_include": [" "]})], "texts as must_include"),
        ([task(reference_answers={"fuzzy_match": "42"})], "list as fuzzy_match"),  # No answer would be paid.
        ([task(reference_answers={"fuzzy_match": "N/A"})], "string_note"),  # A wrong one would fail its episode.
        ([task(reference_answers={"exact": "42"})], "unknown match"),
    ],
)
def test_a_bad_task_file_is_refused(tmp_path, content, words):
    with pytest.raises(InputError, match=words):
        read_tasks(write_tasks(tmp_path / "tasks.json", content))


def test_a_file_from_windows_gives_the_same_tasks(tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps([PRICE], indent=1), encoding="utf-8-sig", newline="\r\n")
    assert read_tasks(tmp_path / "saved.json") == read_tasks(write_tasks(tmp_path / "clean.json", [PRICE]))


def test_an_address_is_held_only_on_a_named_host_and_port():
    sites = Sites({"shopping": "http://localhost:70", "shopping_admin": "http://localhost:70/admin"}, (URLS["map"],))
    assert all(sites.holds(f"http://localhost:70{tail}") for tail in ("", "/a", "?q=1"))
    tails = ("1/", "@127.0.0.1/", "\\@127.0.0.1", ".localhost", "\n")
    others = ["javascript:1", "view-source:http://localhost:70/", "https://localhost:70", URLS["map"]]
    assert not any(map(sites.holds, [*others, *(f"http://localhost:70{tail}" for tail in tails)]))
    ids = [sites.portable(f"http://localhost:70{tail}") for tail in ("", "/admin/x#top", "/administer")]
    assert ids == ["shopping:/", "shopping_admin:/x", "shopping:/administer"]
    rules = "MAP 127.0.0.1:7005 127.0.0.1:7005, MAP localhost:70 localhost:70, MAP * ^NOTFOUND"
    assert sites.chromium_flags()[0] == f"--host-resolver-rules={rules}"


def test_a_default_port_is_dropped_as_chromium_drops_it(build):
    given = {"shopping": "http://localhost:80/", "gitlab": "https://localhost:443/git", "map": "http://localhost:8080"}
    kept = {"shopping": "http://localhost", "gitlab": "https://localhost/git", "map": "http://localhost:8080"}
    assert build(**given)._sites.urls == kept


def test_each_example_is_read_and_an_id_may_be_a_number():
    assert [read_action(assistant(f"Action: {form.example}")).name for form in FORMS.values()] == list(FORMS)
    assert read_action(assistant("<think>go_back()</think>First this.\n`fill(12, 'a)b')`")) == ("fill", ("12", "a)b"))


@pytest.mark.parametrize(
    "command",
    [
        "click(str(12))",
        "click('1'); click('2')",
        "click(f'{page}')",
        "click('1'] + ['2')",
        "click()",
        "click(True)",
        "scroll(0, 1e999)",
        "upload_file('1', 'notes.txt')",
        "goto('\\ud800')",
        f"click({'[' * 3000})",
        f"send_msg_to_user('{'a' * 9000}')",
    ],
    ids=lambda text: text[:30],
)
def test_anything_but_one_listed_call_with_literals_is_refused(command):
    with pytest.raises(ValueError, match=r"Write it as|not one of the commands"):
        read_action(assistant(command))


@given(st.text().filter(lambda text: "  " not in text and "<" not in text))
def test_a_quoted_text_arrives_as_it_was_written(text):
    assert read_action(assistant(f"Action: fill('1', {text!r})")).arguments == ("1", text)
