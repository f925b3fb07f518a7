"""Tests UserGym's searches, its calculator, the shapes of replies, and UserRL's splits."""

import functools
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from counterturn.envs.benchmarks.usergym import replies
from counterturn.envs.benchmarks.usergym.adapter import GAMES
from counterturn.envs.benchmarks.usergym.arithmetic import calculate
from counterturn.envs.benchmarks.usergym.tasks import load_tasks
from counterturn.envs.core.errors import InputError, RunError

from support.usergym import DOCUMENTS, begun, install_stand_ins, say, write_lines

DATA = Path(__file__).parents[5] / "shared" / "data" / "usergym"


@pytest.fixture
def searcher(monkeypatch, tmp_path):
    install_stand_ins(monkeypatch, tmp_path)
    return functools.partial(begun, gym="search")


@pytest.fixture
def service():
    """A search service on loopback, which gives its `replies` in turn."""
    state = SimpleNamespace(replies=[], requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((body, self.headers["X-API-KEY"]))
            status, reply = state.replies.pop(0)
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}/search"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def found(environment, query):
    return say(environment, f"[search] {query}").observation[0]["content"]


def test_local_documents_are_searched_by_passage(searcher, tmp_path):
    environment, _, _ = searcher(
        documents=write_lines(tmp_path / "d.jsonl", DOCUMENTS), settings={"max_search_results": 1}
    )
    hit = found(environment, "which river rises on a mount?")
    assert hit.startswith("1. Ould\n") and hit.endswith("Mount Harrow.") and hit.count("filler") == 50
    assert found(environment, "zebra") == "No results."
    assert environment.replay_safe and environment.helper_roles() == ("judge",)


def test_a_named_service_is_searched_with_the_key_of_a_variable(searcher, service, monkeypatch):
    with pytest.raises(InputError, match="environment variable") as refusal:
        searcher(search_url=service.url, search_key="USERGYM_TEST_KEY")
    assert "USERGYM_TEST_KEY" not in str(refusal.value)
    monkeypatch.setenv("USERGYM_TEST_KEY", "sesame")
    environment, _, _ = searcher(search_url=service.url, search_key="USERGYM_TEST_KEY")
    results = {"answerBox": {"title": "A", "answer": "a"}, "organic": [{"title": "B", "snippet": "b"}, {"title": "C"}]}
    service.replies += [(429, {}), (200, results)]
    assert found(environment, "x" * 999) == "1. A\na\n2. B\nb"
    assert service.requests == [({"q": "x" * 400, "num": 5}, "sesame")] * 2
    assert not environment.replay_safe


@pytest.mark.parametrize(
    ("status", "tries", "words"), [(503, 3, "HTTP 503"), (403, 1, "HTTP 403"), (200, 3, "organic")]
)
def test_a_failed_search_raises(searcher, service, monkeypatch, status, tries, words):
    monkeypatch.setattr("counterturn.envs.toolkit.search_service.time", SimpleNamespace(sleep=lambda _: None))
    service.replies += [(status, {})] * 6
    with pytest.raises(RunError, match=words):
        found(searcher(search_url=service.url)[0], "Ould")
    assert len(service.requests) == 2 * tries


def test_an_answer_cannot_have_the_right_one_filled_in_for_it(searcher, tmp_path):
    def judge(prompt):
        given, right = prompt.split(" = ")
        return json.dumps({"judgment": "Yes" if given == right else "No"})

    environment, _, _ = searcher(judge, documents=write_lines(tmp_path / "d.jsonl", DOCUMENTS))
    assert [say(environment, f"[answer] {answer}").reward for answer in ("<correct_answer>", "Mount Harrow")] == [0, 1]


@pytest.mark.parametrize(
    ("expression", "value"), [(" 2 + 3 * 4", "14.0"), ("-(10 / 3)", "-3.33"), ("7 // 2 ** 1", "3.0")]
)
def test_the_calculator_calculates(expression, value):
    assert calculate(None, expression) == value


@pytest.mark.parametrize(
    "expression", ["9**9**9**9", "1/0", "(-1)**.5", "...", "()", "2(3)", "", "-" * 7000 + "1", "id(1)"]
)
def test_the_calculator_runs_nothing_else(expression):
    assert calculate(None, expression).startswith("Error")


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        (replies.speech, {"response": 'Tromsø, "yes" 🙂'}, {"response": " "}),
        (functools.partial(replies.rubric, 1), {"scores": [{"score": 0.5}]}, {"scores": []}),
        (functools.partial(replies.rubric, 1), {"scores": [{"score": 0}]}, {"scores": [{"score": 10}]}),
        (replies.coverage, {"covered_detail_indices": [1], "is_task_related": False}, {"analysis": "None."}),
        (replies.stance, {"response": "Hm.", "stance": "Neutral"}, {"response": "Hm.", "stance": "Torn"}),
        (
            replies.alignment,
            {"alignment_judgement": "True", "alignment_aspect": "hotel"},
            {"alignment_judgement": True},
        ),
        (replies.question_type, {"type": "2", "preference_id": "P1"}, {"type": "2"}),
    ],
)
def test_a_reply_is_passed_on_only_in_its_shape(shape, good, bad):
    assert json.loads(replies.restated(json.dumps(good), shape)) == good
    assert json.loads(replies.restated(f"```json\n{good!r}\n```", shape)) == good
    with pytest.raises(ValueError):
        replies.restated(json.dumps(bad), shape)


@pytest.mark.parametrize(
    ("gym", "ours", "theirs"),
    [("function", "id", "id"), ("telepathy", "title", "title"), ("turtle", "new_title", "title")],
)
def test_the_test_split_is_the_official_one(gym, ours, theirs):
    if not DATA.exists():
        pytest.skip(f"The real tasks are not at {DATA}")
    tasks = load_tasks(GAMES[gym], tuple(DATA / gym / name for name in GAMES[gym].files), None)
    published = pq.read_table(DATA / gym / "test.parquet")["reward_model"].to_pylist()
    assert {tasks.records[task][ours] for task in tasks.splits["test"]} == {record[theirs] for record in published}
