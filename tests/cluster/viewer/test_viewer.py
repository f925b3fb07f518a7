"""What the viewer reads and answers, without a browser."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import sys
from urllib.parse import urlsplit

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer import export, listing
from counterturn.cluster.viewer.curves import MOST_POINTS, curves
from counterturn.cluster.viewer.groups import find_group
from counterturn.cluster.viewer.listing import Filter, page
from counterturn.cluster.viewer.overview import overview
from counterturn.cluster.viewer.tokens import Tokens

from support.commands import contents, here, started, until
from support.viewing import FILTERS, STORED, add_step, episode, group, mixed_run, new_run, turn, viewing


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return mixed_run(tmp_path_factory.mktemp("mixed"))


def get(url, path, host=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("GET", path, headers={"Host": host} if host else {})
    with connection.getresponse() as response:
        answer = response.status, response.headers, response.read()
    connection.close()
    return answer


def pages(run, wanted):
    after = ""
    while after is not None:
        yield (listed := page(run, wanted, after))
        after = listed["next"]


def held_by(file):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', file.read_text())[1])


@pytest.mark.parametrize(("wanted", "found"), FILTERS)
def test_filters(mixed, wanted, found):
    assert [(row["step"], row["episode"]) for row in page(mixed, Filter(**wanted))["rows"]] == found


@pytest.mark.parametrize("limit", [("PAGE_ROWS", 1), ("PAGE_ROWS", 3), ("PAGE_FILES", 1), ("PAGE_EPISODES", 5)])
def test_pages_give_each_episode_once(mixed, monkeypatch, limit):
    whole = page(mixed, Filter())["rows"]
    monkeypatch.setattr(listing, *limit)
    paged = list(pages(mixed, Filter()))
    assert len(paged) > 1 and len(whole) == 12 and [row for listed in paged for row in listed["rows"]] == whole


def test_a_run_of_100_000_episodes_is_read_a_few_files_at_a_time(tmp_path, monkeypatch):
    run = new_run(tmp_path)
    plain = [group(*[episode(turn("ask", "no"), turn("guess"))] * 5, id=number) for number in range(25)]
    add_step(run, 1, *plain)
    for step in range(2, 801):
        run.episode_file(step, 0).hardlink_to(run.episode_file(1, 0))
        run.record({"step": step, "episodes": 125})
    add_step(run, 801, group(episode(turn("a needle"))))
    opened, real = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda path: opened.append(run.step_of(path)) or real(path))

    assert overview(run)["episodes"] == 100_001 and opened == []
    assert len(page(run, Filter())["rows"]) == 50 and opened == [801, 800]
    opened.clear()
    assert len(find_group(run, Tokens(run), 400, 7)["episodes"]) == 5 and set(opened) == {400}
    opened.clear()
    assert here("view", tmp_path, "--export", tmp_path / "run.html", "--json").json()["groups"] == 32
    assert set(opened) == {801, 800, 799}

    opened.clear()
    search = pages(run, Filter(text="needle"))
    assert [row["preview"] for row in next(search)["rows"]] == ["a needle"] and opened == list(range(801, 784, -1))
    second = next(search)
    assert (second["rows"], second["searched"], len(opened)) == ([], 2000, 33)


def test_a_list_outlasts_dropped_and_damaged_files(tmp_path, monkeypatch):
    run = mixed_run(tmp_path)
    monkeypatch.setattr(listing, "PAGE_ROWS", 3)
    after, listed = page(run, Filter())["next"], run.episode_files()
    run.episode_file(3, 0).unlink()
    assert [row["preview"] for row in page(run, Filter(), after)["rows"]] == ["won 2", "lost 2", "slow 2"]

    monkeypatch.setattr(run, "episode_files", lambda: listed)  # As if it went between the listing and the reading.
    run.episode_file(2, 0).write_bytes(b"PAR1")
    found = page(run, Filter())
    (fault,) = found["faults"]
    assert "step-000002" in fault and {row["step"] for row in found["rows"]} == {1}
    pq.write_table(pa.table({"other": [1]}), run.episode_file(2, 0))
    assert "holds no episodes" in page(run, Filter())["faults"][0]


def test_an_older_run_says_that_it_does_not_know_its_parts():
    found = page(RunFolder(STORED / "run-1"), Filter(part="maze"))
    assert not found["rows"] and "without their part" in found["faults"][0]


def test_a_long_curve_keeps_its_extremes_and_only_values_that_were_recorded():
    losses = {step: step % 7 for step in range(1, 10 * MOST_POINTS + 1)} | {501: -1, 502: 9}
    lines = [{"step": step, "loss": loss, "eval_loss": 1, "note": "text", "gap": None} for step, loss in losses.items()]
    (name, points), (_, held_out) = curves(lines)
    assert name == "loss"
    assert len(points) <= MOST_POINTS
    assert {(1, 1), (501, -1), (502, 9), max(losses.items())} <= set(points) <= set(losses.items())
    assert len(held_out) == len(lines)


def test_tokens_are_decoded_by_the_tokenizer_that_is_at_hand(tmp_path, monkeypatch):
    text, source = "Yes, 猫é <b>", STORED / "policy" / "tokenizer.json"
    ids = Tokenizer.from_file(str(source)).encode(text).ids
    pieces = Tokens(RunFolder(STORED / "run-1")).pieces(ids)
    assert len(pieces) == len(ids) and "".join(pieces) == text and "猫" in pieces

    assert Tokens(new_run(tmp_path / "gone", model="../no/such/model")).pieces(ids) is None
    assert Tokens(new_run(tmp_path / "live", model=str(source.parent))).pieces(ids) == pieces
    cached = tmp_path / "hub" / "models--some--model"
    shutil.copytree(source.parent, cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    assert Tokens(new_run(tmp_path / "named", model="some/model")).pieces(ids) == pieces


def test_cvts_kept_arm_stands_at_the_turn_that_it_keeps():
    run = RunFolder(STORED / "run-5")
    places = {(row["step"], int(row["group"])) for row in page(run, Filter())["rows"]}
    episodes = [episode for place in places for episode in find_group(run, Tokens(run), *place)["episodes"]]
    turns = [pair for episode in episodes for pair in enumerate(episode["turns"])]
    starts = {(branch["label"], branch["first"] - number) for number, turn in turns for branch in turn["branches"]}
    assert starts == {("deletion", 0), ("perturbation", 0), ("kept", 1)}


def test_another_user_of_the_machine_is_refused(mixed, monkeypatch):
    with viewing(mixed) as url:
        assert get(url, "/api/overview")[0] == 200
        if user := os.getuid():  # Only root can act as another user, so here the server passes for one.
            monkeypatch.setattr(os, "getuid", lambda: user + 1)
        os.seteuid(user or 65534)
        try:
            client = socket.socket()
        finally:
            os.seteuid(user)
        with client, client.makefile("rb") as response:
            client.connect(("127.0.0.1", urlsplit(url).port))
            client.sendall(b"GET /api/overview HTTP/1.0\r\nHost: localhost\r\n\r\n")
            assert response.readline().split()[1] == b"403"


def test_the_server_answers_only_to_its_own_names_and_refuses_bad_questions(mixed):
    with viewing(mixed) as url:
        for host in ("localhost:9", "LOCALHOST", "127.0.0.1:9", "[::1]:9"):
            assert get(url, "/api/overview", host)[0] == 200
        for host in ("site.test", "localhost.site.test:9", "127.0.0.1.site.test"):
            assert {get(url, path, host)[0] for path in ("/", "/api/overview", "/api/episodes")} == {403}
        policy = get(url, "/")[1]["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'; script-src 'sha256-") and "unsafe" not in policy
        assert get(url, "/images/..%2F..%2Frecipe.toml")[0] == get(url, f"/images/{'0' * 32}-1x1.png")[0] == 404
        for path, message in [
            ("episodes?step=last", "'last' is neither"),
            ("episodes?outcome=faild", "Did you mean failed?"),
            ("episodes?after=x", "no place"),
            ("group?step=1&group=-1", "must be a number"),
            ("group?step=1&group=3", "Step 1 has no group 3"),
        ]:
            status, _, body = get(url, f"/api/{path}")
            assert status == 400 and message in json.loads(body)["error"]


def test_the_command_serves_on_loopback_without_torch_and_writes_nothing(mixed, tmp_path):
    code = "import sys; sys.modules.update(torch=None, ray=None); import counterturn.cluster.cli.main as c; c.main()"
    before = contents(mixed.path)
    with started(tmp_path / "log", "view", mixed.path, "--json", command=[sys.executable, "-c", code]) as process:
        url = json.loads(until(lambda: (text := process.log.read_text()).endswith("\n") and text, process))["url"]
        assert json.loads(get(url, "/api/group?step=2&group=4")[2])["episodes"][0]["reward"] == 1
        assert {link.laddr.ip for link in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert contents(mixed.path) == before


def test_an_export_holds_whole_groups_up_to_its_limit(mixed, tmp_path):
    file = tmp_path / "run.html"
    result = here("view", mixed.path, "--export", file, "--outcome", "failed", "--groups", 2)
    assert "2 groups" in result.out
    held = [(group["step"], group["group"], len(group["episodes"])) for group in held_by(file)["groups"]]
    assert held == [(3, str(2**60 + 3), 2), (2, str(2**60 + 2), 2)]


def test_mistakes_are_refused_and_nothing_is_overwritten(mixed, tmp_path, monkeypatch):
    (kept := tmp_path / "kept.html").write_text("mine")
    new = tmp_path / "new.html"
    broken = new_run(tmp_path / "broken")
    broken.record({"loss": 1})
    monkeypatch.setattr(export, "MOST_BYTES", 2000)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([tmp_path / "broken" / "episodes"], "is not a run's folder"),
            ([broken.path], "a whole number as its step"),
            ([mixed.path, "--port", taken.getsockname()[1]], "Cannot listen"),
            ([mixed.path, "--step", "2"], "choose what --export writes"),
            ([mixed.path, "--export", kept], "exists"),
            ([mixed.path, "--export", new, "--part", "mazes"], "Did you mean maze?"),
            ([mixed.path, "--export", new, "--step", "9"], "passes --step 9"),
            ([mixed.path, "--export", new], "Give a smaller --groups"),
            ([mixed.path, "--export", tmp_path / "no" / "new.html", "--groups", 1], "Cannot write"),
        ]:
            result = here("view", *arguments)
            assert result.code == 2 and message in " ".join(result.err.split()), result.err
    assert kept.read_text() == "mine" and not new.exists()
