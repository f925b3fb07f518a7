"""The mirror against a real S3 server, on run folders that are written without training."""

import hashlib
import itertools
import json
import logging
import os
import random
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from unittest.mock import ANY

import pytest

from counterturn.cluster.store import background
from counterturn.cluster.store.checkpoints import checksums
from counterturn.cluster.store.mirror import bucket, lease
from counterturn.cluster.store.mirror.mirror import mirroring
from counterturn.cluster.store.mirror.restore import restore
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs import InputError, RunError

from support.commands import TIMED
from support.stores import closed_port, manifest, objects, place, s3_server
from support.viewing import STORED

pytestmark = pytest.mark.slow

LONG = 600
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    from botocore.session import Session

    create, clients = Session.create_client, {}

    def shared(session, *arguments, **options):
        """Making a client takes longer than most of these tests do."""
        variables = tuple(value for name, value in sorted(os.environ.items()) if name.startswith("AWS_"))
        if variables not in clients:
            clients[variables] = create(session, *arguments, **options)
        return clients[variables]

    with s3_server(tmp_path_factory.mktemp("s3")) as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "create_client", shared)
        yield client


@pytest.fixture
def url(s3, monkeypatch):
    monkeypatch.setattr(bucket, "ATTEMPTS", 1)
    monkeypatch.setattr(background, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(background, "LONGEST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    monkeypatch.setattr(lease, "RENEW_SECONDS", LONG)
    return f"s3://runs/team/a={next(NUMBERS)},b=é %2F"


@pytest.fixture
def wire(monkeypatch):
    """Passes every request to the store through `wire.send(request, send)`, which a test may replace."""
    from botocore.httpsession import URLLib3Session

    class Wire:
        send = staticmethod(lambda request, send: send())

    real = URLLib3Session.send
    monkeypatch.setattr(URLLib3Session, "send", lambda own, request: Wire.send(request, lambda: real(own, request)))
    return Wire


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("counterturn"), "propagate", True)
    return caplog


def down(request, send):
    from botocore.exceptions import EndpointConnectionError

    raise EndpointConnectionError(endpoint_url=request.url)


def up(request, send):
    return send()


def new_run(path, command="train"):
    path.mkdir()
    (path / "recipe.toml").write_text("steps = 100\n")
    (path / "run.json").write_text(json.dumps({"format": 1, "command": command}))
    run = RunFolder(path)
    with run.reopened():
        run.rewind()
    return run


def advance(run, steps=1, keep=1, size=100, save=True, **metrics):
    """Writes what so many steps of two ranks would, and a checkpoint."""
    first = max((row["step"] for row in run.lines()), default=0) + 1
    for step in range(first, first + steps):
        run.record({"step": step, "loss": random.random()} | metrics)
        run.episode_file(step, 0).write_bytes(os.urandom(20))
        with run.log.open("a") as file:
            file.write(f"step {step}\n")
    if save:
        with run.new_checkpoint(step, keep) as (folder, state):
            for rank, length in enumerate((size, 10)):
                (folder / f"shard-{rank}.safetensors").write_bytes(os.urandom(length))
            state |= {"methods": {}, "checksums": checksums(folder)}


def export(run):
    with run.new_model() as folder:
        for name in ("config.json", "a.safetensors", "b.safetensors"):
            (folder / name).write_text(str(run.checkpoints.last()))


def files(run):
    found = {path.relative_to(run.path).as_posix(): path for path in run.path.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if name not in (".lock", lease.TOKEN_FILE)}


def fetched(url, path):
    restore(url, run := RunFolder(path), lambda _: None)
    return run


@contextmanager
def job(url, run, patience=LONG):
    with mirroring(url, run, patience, LONG) as mirror:
        yield mirror


def mirrored(url, path, *arguments, **options):
    with job(url, run := new_run(path)):
        advance(run, *arguments, **options)
    return run


def caught_up(mirror):
    assert mirror.copy.wait(LONG, LONG)


def test_evaluations_are_mirrored_as_of_the_checkpoint_and_one_that_is_played_again_is_replaced(url, tmp_path):
    run = new_run(tmp_path / "run")
    (run.evaluations / "images").mkdir(parents=True)
    (run.evaluations / "images" / "a.png").write_bytes(b"image")
    for step in (1, 2, 9):
        run.evaluation_file(step).write_bytes(b"first")
    with job(url, run):
        advance(run, 2, eval_episodes=4)
    run.evaluation_file(1).unlink()
    run.evaluation_file(2).write_bytes(b"again")
    with job(url, run):
        advance(run)

    kept = {name: data for name, data in files(fetched(url, tmp_path / "copy")).items() if "evaluations" in name}
    assert kept == {
        "evaluations/images/a.png": b"image",
        "evaluations/step-000001.parquet": b"first",
        "evaluations/step-000002.parquet": b"again",
    }


def test_an_empty_disk_gets_the_run_as_of_its_checkpoint_with_the_best_and_no_other_files(
    s3, url, tmp_path, monkeypatch
):
    monkeypatch.setattr(bucket, "PART_BYTES", 5 * 2**20)
    run = new_run(tmp_path / "a")
    for name in ("episodes/images/1.png", "wandb/id", "code/play.sh", os.fsdecode(b"code/\xff ?#.txt")):
        (run.path / name).parent.mkdir(parents=True, exist_ok=True)
        (run.path / name).write_text("text")
    (run.path / "code/play.sh").chmod(0o755)
    with job(url, run) as mirror:
        advance(run, 2, eval_success=1.0)
        caught_up(mirror)
        run.amend({"eval_turns": 3})
        advance(run, 2)
        caught_up(mirror)
        advance(run, size=6 * 2**20)
        expected = files(run)
        advance(run, save=False)
        for name in ("keys.env", "code/.env"):
            (run.path / name).write_text("secret")
    copy = fetched(url, tmp_path / "b")
    assert files(copy) == expected | {"run.log": run.log.read_bytes()}
    assert copy.checkpoints.steps() == [2, 5]
    assert os.access(copy.path / "code/play.sh", os.X_OK)
    assert not any("step-000004/" in key for key in objects(s3, url))
    (large,) = (key for key, size in objects(s3, url).items() if size > 2**20)
    assert s3.head_object(**place(url, large))["ETag"].endswith('-2"')


def test_the_store_holds_a_whole_run_and_no_mixed_model_after_every_write(s3, url, tmp_path, wire):
    run = mirrored(url, tmp_path / "a")
    export(run)
    with job(url, run):
        pass
    alone, steps, faults = threading.Lock(), [], []

    def check_after(request, send):
        if request.method == "GET" or request.method == "HEAD":
            return send()
        with alone:
            answer = send()
            try:
                copy = fetched(url, tmp_path / f"copy-{len(steps)}")
                copy.checkpoints.verify(step := copy.checkpoints.last())
                assert copy.lines() == run.lines()[:step]
                assert len(copy.episode_files()) == step
                if "model/config.json" in (keys := [key for key in objects(s3, url) if key.startswith("model/")]):
                    assert len(keys) == 3
                    assert len({s3.get_object(**place(url, key))["Body"].read() for key in keys}) == 1
                steps.append(step)
            except Exception as error:
                faults.append(error)
            return answer

    advance(run)
    export(run)
    wire.send = check_after
    with job(url, run):
        pass
    assert not faults
    assert steps == sorted(steps)
    assert set(steps) == {1, 2}
    assert s3.get_object(**place(url, "model/a.safetensors"))["Body"].read() == b"2"


def test_a_checkpoint_costs_the_same_however_long_the_run_is(s3, url, tmp_path, wire):
    def cost():
        requests = []
        before = objects(s3, url)
        wire.send = lambda request, send: requests.append(request) or send()
        advance(run)
        caught_up(mirror)
        wire.send = up
        return len(requests), sum(size for key, size in objects(s3, url).items() if key not in before)

    with job(url, run := new_run(tmp_path / "a")) as mirror:
        advance(run, 2)
        caught_up(mirror)
        early = cost()
        advance(run, 40)
        caught_up(mirror)
        late = cost()
    assert late[0] == early[0]
    assert late[1] < early[1] + 100


def test_an_upload_that_is_slower_than_checkpoints_is_completed_and_skips_to_the_newest(s3, url, tmp_path, wire):
    reached, released, committed = threading.Event(), threading.Event(), []

    def slow(request, send):
        if "step-000001/" in request.url:
            reached.set()
            released.wait(LONG)
        if request.method == "PUT" and request.url.endswith("manifest.json"):
            committed.append(json.loads(request.body.getvalue())["step"])
        return send()

    wire.send = slow
    with job(url, run := new_run(tmp_path / "a")):
        advance(run)
        reached.wait(LONG)
        for _ in range(3):
            advance(run)
        assert run.checkpoints.steps() == [1, 4]
        released.set()
    assert sorted(set(committed)) == [0, 1, 4]
    assert run.checkpoints.steps() == [4]


def test_a_store_that_is_down_delays_the_copy_and_loses_nothing(s3, url, tmp_path, wire, log):
    run = mirrored(url, tmp_path / "a")
    tries = threading.Semaphore(0)
    wire.send = lambda request, send: tries.release() or down(request, send)
    assert not restore(url, run, lambda _: None)
    with pytest.raises(RunError, match=r"is behind.*same command again"), job(url, run, patience=0):
        advance(run, 2)
    log.clear()
    with job(url, run):
        advance(run, 2)
        while "falling behind" not in log.text:
            tries.acquire(timeout=0.1)
        wire.send = up
    assert "has caught up" in log.text
    assert files(fetched(url, tmp_path / "b")) == files(run)


def test_the_wait_for_a_copy_ends_if_every_try_sends_data_and_then_fails(url):
    def copy():
        failing.progressed()
        raise OSError("It is full.")

    failing = background.BackgroundCopy("The store", copy)
    failing.request()
    assert not failing.wait(0.2, deadline=float("inf"))
    failing.close()


FROZEN_JOB = """
import sys, threading
from pathlib import Path
from botocore.httpsession import URLLib3Session
from counterturn.cluster.store.mirror.mirror import mirroring
from counterturn.cluster.store.run_folder import RunFolder

send, frozen = URLLib3Session.send, threading.Event()
URLLib3Session.send = lambda own, request: (
    frozen.set() or threading.Event().wait() if "shard-0" in request.url else send(own, request)
)
with mirroring(sys.argv[1], RunFolder(Path(sys.argv[2])), 0, 0):
    frozen.wait()
"""


def test_a_job_that_has_given_up_exits_while_its_upload_still_hangs(url, tmp_path):
    advance(run := new_run(tmp_path / "a"))
    done = subprocess.run([sys.executable, "-c", FROZEN_JOB, url, run.path], capture_output=True, timeout=LONG)
    assert done.returncode == 1
    assert b"is behind" in done.stderr


def test_answers_that_are_lost_leave_a_whole_run_and_no_stray_object(s3, url, tmp_path, wire):
    lost = set()

    def losing_each_kind_once(request, send):
        answer = send()
        kind = request.method, request.url.rpartition("/")[2], len(run.lines())
        if request.method != "GET" and kind not in lost:
            lost.add(kind)
            down(request, send)
        return answer

    run = new_run(tmp_path / "a")
    wire.send = losing_each_kind_once
    with job(url, run) as mirror:
        advance(run)
        caught_up(mirror)
        advance(run)
    wire.send = up
    assert files(fetched(url, tmp_path / "b")) == files(run)
    assert sum(key.endswith(".safetensors") for key in objects(s3, url)) == 2


def test_an_empty_disk_begins_no_run_while_the_store_cannot_be_reached(url, tmp_path, monkeypatch):
    with closed_port() as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        with pytest.raises(RunError, match="no new one is begun"):
            fetched(url, tmp_path / "a")
    assert not (tmp_path / "a").exists()


def test_another_run_is_refused_even_if_the_store_was_down_when_it_began(s3, url, tmp_path, wire):
    mirrored(url, tmp_path / "a")
    before = manifest(s3, url), objects(s3, url)
    advance(other := new_run(tmp_path / "b"), 5)
    with pytest.raises(InputError, match="holds another run"):
        fetched(url, other.path)
    wire.send = down
    with pytest.raises(RunError, match="holds another run"), job(url, other):
        wire.send = up
    assert (manifest(s3, url), objects(s3, url)) == before


def test_a_stale_folder_catches_up_and_one_that_went_its_own_way_is_refused(url, tmp_path):
    first = mirrored(url, tmp_path / "a")
    advance(first, save=False)
    advance(behind := fetched(url, tmp_path / "d"))
    advance(apart := fetched(url, tmp_path / "c"), 5)
    with job(url, second := fetched(url, tmp_path / "b")):
        advance(second, 2)
    with pytest.raises(InputError, match="is ahead of"), job(url, first):
        pass
    assert files(fetched(url, first.path)) == files(second)
    for own in (behind, apart):
        before = files(own)
        with pytest.raises(InputError, match="trained this run apart"):
            fetched(url, own.path)
        assert files(own) == before


def clock_metrics(value):
    """Returns a metric of each kind that differs between two equal runs."""
    return {f"some{ending}" if ending.startswith("_") else ending: value for ending in TIMED}


def test_a_folder_whose_last_step_another_job_repeated_exactly_catches_up(url, tmp_path):
    advance(first := mirrored(url, tmp_path / "a"), loss=0.5, **clock_metrics(1.0))
    with job(url, second := fetched(url, tmp_path / "b")):
        advance(second, loss=0.5, **clock_metrics(2.0))
        advance(second)
    assert files(fetched(url, first.path)) == files(second)


def test_a_folder_goes_on_with_a_mirror_whose_digest_includes_the_throughput(url, tmp_path, monkeypatch):
    with monkeypatch.context() as released:
        stored = hashlib.sha256(b'{"loss": 0.5, "mfu": 0.3, "step": 1}').hexdigest()
        released.setattr("counterturn.cluster.store.mirror.upload.history_digest", lambda _: stored)
        run = mirrored(url, tmp_path / "a", loss=0.5, step_seconds=1.0, mfu=0.3)
    with job(url, run):
        advance(run)
    assert fetched(url, tmp_path / "b").saved_step() == 2


def test_a_second_job_is_refused_while_the_first_renews_its_lease(url, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", LONG)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.3)
    with job(url, run := new_run(tmp_path / "a")):
        advance(run)
        with pytest.raises(InputError, match="Another job is writing"):
            fetched(url, tmp_path / "b")
    assert fetched(url, tmp_path / "b").checkpoints.steps() == [1]


def test_a_job_that_was_taken_for_dead_changes_nothing_and_ends(url, tmp_path, wire):
    reached, released = threading.Event(), threading.Event()

    def stalling(request, send):
        if (
            request.method == "PUT"
            and b'"step":2' in getattr(request.body, "getvalue", bytes)()
            and not reached.is_set()
        ):
            reached.set()
            released.wait(LONG)
        return send()

    first = mirrored(url, tmp_path / "a")
    wire.send = stalling
    with pytest.raises(RunError, match="taken over"), job(url, first) as mirror:
        advance(first)
        reached.wait(LONG)
        with job(url, second := fetched(url, tmp_path / "b")):
            advance(second)
        released.set()
        assert not mirror.copy.wait(LONG, LONG)
        mirror.require_own()
        pytest.fail("It went on.")
    assert files(fetched(url, tmp_path / "c")) == files(second)


def test_an_interrupted_download_is_no_run_and_goes_on_where_it_was(url, tmp_path, wire):
    run = mirrored(url, tmp_path / "a", 2)
    arrived, asked = threading.Event(), []

    def failing(request, send):
        if "shard-1" in request.url:
            arrived.wait(LONG)
            down(request, send)
        return send()

    real = bucket.Bucket.download

    def download(own, key, *arguments):
        real(own, key, *arguments)
        if "shard-0" in key:
            arrived.set()

    wire.send = failing
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="goes on with the download"):
        patch.setattr(bucket.Bucket, "download", download)
        fetched(url, tmp_path / "b")
    assert not RunFolder(tmp_path / "b").has_begun()
    wire.send = lambda request, send: asked.append(request.url) or send()
    assert files(fetched(url, tmp_path / "b")) == files(run)
    assert not any("shard-0" in address for address in asked)


def test_a_download_that_another_job_overtakes_does_not_call_the_mirror_damaged(url, tmp_path):
    first = mirrored(url, tmp_path / "a")

    def overtake(_):
        with job(url, first):
            advance(first)

    with pytest.raises(InputError, match="Another job has written"):
        restore(url, RunFolder(tmp_path / "b"), overtake)
    assert files(fetched(url, tmp_path / "b")) == files(first)


def key_of(s3, url, part):
    return max(key for key in objects(s3, url) if part in key)


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_offered(s3, url, tmp_path):
    with job(url, run := new_run(tmp_path / "a")):
        advance(run, keep=2)
        advance(run, keep=2)
    s3.put_object(**place(url, key_of(s3, url, "step-000002/shard-0")), Body=bytes(100))
    with pytest.raises(InputError, match=r"step-000002/shard-0.*damaged.*goes on after step 1"):
        fetched(url, tmp_path / "b")
    RunFolder(tmp_path / "b").checkpoints.verify(1)
    assert RunFolder(tmp_path / "b").checkpoints.steps() == [1]


def test_a_lost_episode_file_does_not_stop_a_resume_and_a_whole_folder_mends_the_mirror(s3, url, tmp_path, log):
    run = mirrored(url, tmp_path / "a", 2)
    s3.delete_object(**place(url, key_of(s3, url, "step-000001-rank")))
    assert len(fetched(url, tmp_path / "b").episode_files()) == 1
    assert "step-000001-rank-000.parquet" in log.text
    s3.delete_object(**place(url, manifest(s3, url)["index"]["key"]))
    with pytest.raises(InputError, match="is damaged"):
        fetched(url, tmp_path / "c")
    with job(url, run):
        pass
    assert files(fetched(url, tmp_path / "c")) == files(run)


def test_a_checkpoint_that_the_disk_has_damaged_does_not_replace_a_whole_one(s3, url, tmp_path, log):
    run = mirrored(url, tmp_path / "a")
    advance(run)
    (run.checkpoints.folder(2) / "shard-0.safetensors").write_bytes(bytes(100))
    with pytest.raises(RunError, match="does not match its checksum"), job(url, run, patience=0) as mirror:
        while not mirror.copy.problem:
            mirror.copy.wait(0.05, 0.05)
    assert fetched(url, tmp_path / "b").checkpoints.steps() == [1]


def test_a_name_from_the_store_cannot_leave_the_folder(s3, url, tmp_path):
    mirrored(url, tmp_path / "a")
    header = manifest(s3, url)
    listed = json.load(s3.get_object(**place(url, header["index"]["key"]))["Body"])["added"][0]
    for name in ("../outside", "code/../../../outside", str(tmp_path / "outside"), ".lock", "code/a\0"):
        index = json.dumps({"previous": None, "added": [listed | {"name": name}], "removed": []}).encode()
        s3.put_object(**place(url, header["index"]["key"]), Body=index)
        header["index"]["sha256"] = hashlib.sha256(index).hexdigest()
        s3.put_object(**place(url, "manifest.json"), Body=json.dumps(header))
        with pytest.raises(InputError, match="no run's file"):
            fetched(url, tmp_path / "b")
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("model/weights.bin", "theirs", "neither empty nor"),
        ("manifest.json", "[1", "is damaged, or is not a mirror's"),
        ("manifest.json", '{"format": 2}', "newer Counterturn"),
    ],
)
def test_a_prefix_with_other_things_in_it_is_refused(s3, url, tmp_path, key, text, message):
    s3.put_object(**place(url, key), Body=text)
    with pytest.raises(InputError, match=message):
        fetched(url, tmp_path / "a")


def test_a_missing_bucket_wrong_keys_and_no_keys_are_refused(url, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="does not exist"):
        fetched("s3://absent/run", tmp_path)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(InputError, match=r"refuses access.*SignatureDoesNotMatch"):
        fetched(url, tmp_path)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(InputError, match="no keys"):
        fetched(url, tmp_path)


def test_a_mirror_that_is_deleted_under_a_run_or_changed_for_another_gets_all_of_it(s3, url, tmp_path):
    with job(url, run := new_run(tmp_path / "a")) as mirror:
        advance(run)
        caught_up(mirror)
        for key in objects(s3, url):
            s3.delete_object(**place(url, key))
        advance(run)
    with job(f"{url}-other/", run):
        pass
    assert files(fetched(url, tmp_path / "b")) == files(fetched(f"{url}-other", tmp_path / "c")) == files(run)


def test_a_mirror_that_a_release_stored_is_downloaded_whole_and_goes_on(s3, url, tmp_path):
    """`mirror-1` holds the objects of `run-2`'s mirror, and is never rewritten."""
    for key, data in files(RunFolder(STORED / "mirror-1")).items():
        s3.put_object(**place(url, key), Body=data)
    run = fetched(url, tmp_path / "a")
    expected = {name: data for name, data in files(RunFolder(STORED / "run-2")).items() if "model/" not in name}
    assert files(run) == expected | {"run.json": ANY}
    with job(url, run):
        advance(run)
    assert files(fetched(url, tmp_path / "b")) == files(run)


def test_an_sft_run_keeps_its_checkpoint_in_the_store_until_its_model_is_there(s3, url, tmp_path):
    with job(url, run := new_run(tmp_path / "a", "sft")) as mirror:
        advance(run)
        caught_up(mirror)
        stale = fetched(url, tmp_path / "b")
        advance(run, save=False)
        export(run)
        shutil.rmtree(run.checkpoints.path)
    assert files(fetched(url, stale.path)) == files(run)
    assert stale.is_finished_sft()
    assert not any("checkpoints" in key for key in objects(s3, url))
