"""Runs through real Ray actors, each from a process of its own."""

import inspect
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from unittest import mock

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from counterturn.cluster.config.parse import MODELS
from counterturn.cluster.runtime.local_ray import local_ray
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.core.errors import RunError
from counterturn.envs.data.store import read_episodes

from support.commands import COMMAND, GAMES, SIZES, SMALL, apart, forked, metrics, survivors
from support.models import plain_model
from support.warm import CLI, ray_run, warm

pytestmark = pytest.mark.slow

KEYS = (
    *("reward", "success", "turns", "entropy", "mismatch_kl", "grad_norm", "tied_groups", "failed_episodes"),
    *("rollout_seconds", "learner_seconds", "sync_seconds"),
)
NAMESPACE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]


def test_ray_starts_twice_in_one_process_and_prepares_its_workers_before_they_import_torch():
    program = (
        "import os, sys\n"
        "os.environ.pop('OMP_WAIT_POLICY', None)\n"
        "from counterturn.cluster.config.parse import load_recipe\n"
        "from counterturn.cluster.planning.plan import make_plan\n"
        "from counterturn.cluster.runtime.runtime import start_runtime\n"
        "seen = lambda: (os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)\n"
        "demo = make_plan(load_recipe('demo'), training=False)\n"
        "for _ in range(2):\n"
        "    with start_runtime(demo) as runtime:\n"
        "        import ray\n"
        "        print(runtime.host.cores, *ray.get(ray.remote(seen).remote()))"
    )
    assert apart(command=[sys.executable, "-c", program]).out.splitlines() == ["1 PASSIVE False"] * 2


def test_a_start_that_ray_gives_up_on_is_a_message(tmp_path, monkeypatch):
    import ray

    words = "The current node timed out during startup."
    assert words in inspect.getsource(ray._private.node.Node.__init__)
    monkeypatch.setattr(ray, "init", mock.Mock(side_effect=Exception(words)))
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)  # So that it is put back.
    with pytest.raises(RunError, match="Ray did not start"), local_ray(tmp_path):
        pytest.fail("It started.")


@pytest.mark.parametrize("name", ["é", "a-long-path-" * 4])
def test_a_temporary_folder_that_ray_cannot_use_is_a_message(name):
    with tempfile.TemporaryDirectory(prefix=name, dir="/tmp") as folder:
        result = forked("eval", "demo", *SMALL, env=os.environ | {"RAY_TMPDIR": folder})
    assert result.code == 2 and "RAY_TMPDIR=/tmp" in result.err and "Traceback" not in result.err


def test_rays_private_names_are_replaced_only_while_it_starts(tmp_path, monkeypatch):
    import ray

    def current():
        node, utils, services = ray._private.node.Node, ray._private.utils, ray._private.services
        return [node.start_monitor, node.start_api_server, utils.get_dashboard_dependency_error, services.ConsolePopen]

    before = current()
    during = []
    monkeypatch.setattr(ray, "init", lambda **_: during.extend(current()))
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True)  # As after a user's own import.
    with local_ray(tmp_path):
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        assert current() == before
    assert [old is new for old, new in zip(before, during, strict=True)] == [False] * 3 + [sys.platform != "linux"]


def test_two_ranks_and_two_of_each_pool_with_overlap(tmp_path):
    """The three groups of a step do not divide evenly between the two ranks."""
    pools = ["learner.ranks=2", "rollout.replicas=2", "rollout.workers=2", "rollout.sandboxes=2", "rollout.max_lag=1"]
    method = f"credit.method=infopo,{GAMES}:TurnCounter"
    summary = forked("train", "demo", *SIZES, *pools, method, "steps=4", "--out", tmp_path, "--json").json()
    before, *steps = metrics(tmp_path)
    assert (before["step"], before["eval_success"]) == (0, summary["eval_success_before"])
    assert [line["step"] for line in steps] == [1, 2, 3, 4] and "eval_turns" in steps[-1]
    assert all(isinstance(line[key], int | float) for line in steps for key in KEYS)
    assert max(line["lag"] for line in steps) == 1
    assert max(line["self_check_gap"] for line in steps) < 1e-4
    assert steps[1]["credit_seen"] == pytest.approx(12 * steps[0]["turns"])
    stored = [group.id for path in RunFolder(tmp_path).episode_files() for group, _ in read_episodes(path)]
    assert sorted(stored) == list(range(12))
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")

    model, tokenizer = plain_model(tmp_path / "model"), AutoTokenizer.from_pretrained(tmp_path / "model")
    assert not torch.equal(model.lm_head.weight, plain_model(MODELS / "starter").lm_head.weight)
    group, _ = next(read_episodes(RunFolder(tmp_path).episode_files()[0]))
    prompt = tokenizer.apply_chat_template(group.episodes[0].prompt, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert re.fullmatch(r"Left: P1 P2 P3 P4\n(.*\nIs the \w+ \w+\?|Answer: P\d)<\|end\|>", tokenizer.decode(reply))


def test_a_users_environment_keeps_its_thread_and_its_own_copy_of_its_keys():
    result = forked("eval", "demo", f"env.name={GAMES}:Ledger", "eval.episodes=40", "--json").json()
    assert (result["failed"], result["truncated"], result["reward"], result["turns"]) == (0, 40, 1, 1)


def test_metrics_are_served_and_ctrl_c_leaves_no_process(tmp_path):
    arguments = ["train", "demo", *SMALL, "steps=10000", "--out", tmp_path]
    # A shell's background job inherits a SIGINT that is ignored.
    in_terminal = warm("-c", f"import signal; signal.signal(2, signal.default_int_handler); {CLI[-1]}")
    run = subprocess.Popen([*in_terminal, *arguments], stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        address = next(found for line in run.stderr if (found := re.search(r"http://127.0.0.1:\d+/metrics", line)))
        next(line for line in run.stderr if line.startswith("step 2/"))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address.group()) as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        trainer, processes = ray_run()
        os.killpg(trainer.pid, signal.SIGINT)  # As a terminal does.
        rest = run.communicate(timeout=120)[1]
    finally:
        run.kill()
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert samples["counterturn_step"] >= 2 and samples["counterturn_episodes_total"] >= 24
    assert run.returncode == 130 and "Traceback" not in rest
    assert len(processes) >= 6
    assert survivors(processes) == []


def test_a_run_speaks_to_loopback_only_and_leaves_the_home_folder_alone(tmp_path):
    """In a network namespace with nothing but loopback, so that a call that should not be made goes nowhere."""
    if not (shutil.which("strace") and shutil.which("unshare") and apart("true", command=NAMESPACE).code == 0):
        pytest.skip("Needs strace, iproute2 and the right to make a namespace")
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    plain = {name: os.environ[name] for name in os.environ if not re.match("RAY_(?!worker_nice)|GLOO_|HF_|XDG_", name)}
    tracer = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-e", "signal=none", "-o", trace]
    arguments = ["train", "demo", *SMALL, "--out", tmp_path / "run", "--json"]
    apart(*arguments, command=NAMESPACE + tracer + COMMAND, env=plain | {"HOME": str(home)}).json()

    calls = re.findall(r'(?:connect|bind)\(.*?_port=htons\((\d+)\).*?"([\d.:a-f]+)"', trace.read_text())
    addresses = {(getattr(ip := ipaddress.ip_address(text), "ipv4_mapped", None) or ip, port) for port, text in calls}
    assert addresses
    assert [(ip, port) for ip, port in addresses if not ip.is_loopback or port == "53"] == []
    assert [path for path in home.rglob("*") if "ray" in path.name] == []
