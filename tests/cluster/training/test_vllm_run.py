"""The production path: real vLLM in a Ray actor, fed by two FSDP2 ranks."""

import operator
import os
import shutil
import socket
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from counterturn.actors.inference.vllm.engine import CPU_ENVIRONMENT, ENVIRONMENT
from counterturn.cluster.config.parse import MODELS

from support import fake_nccl, faults
from support.commands import SMALL, forked, groups, here, metrics, started, until
from support.history import COUNTED, assert_each_group_was_trained_once
from support.hosts import Cluster
from support.warm import python, warm

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("tied", "own"),
    [(True, "learner.ranks=2"), (False, "learner.ranks=2"), (True, "learner.lora_rank=4 rollout.share_gpu=true")],
)
def test_sampler_and_learner_agree_before_and_after_an_update(tmp_path, tied, own):
    path = shutil.copytree(MODELS / "starter", tmp_path / "starter")
    if not tied:
        model = AutoModelForCausalLM.from_pretrained(path)
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.save_pretrained(path)
    settings = [
        f"model.path={path}",
        "rollout.engine=vllm",
        *own.split(),
        "learner.lr=1e-3",
        "sampling.max_tokens=32",
        "model.dtype=float32",
    ]
    out = tmp_path / "run"
    forked("train", "demo", *SMALL, *settings, "--out", out, "--json", vllm=True).json()
    before, *steps = metrics(out)
    assert max(line["self_check_gap"] for line in (before, *steps)) < 1e-4
    assert all(line["grad_norm"] > 0 and line["mismatch_kl"] < 1e-9 for line in steps)


def test_a_local_smollm2_is_the_oracle_in_a_pool_of_its_own(tmp_path):
    out = tmp_path / "run"
    oracle = ["env.oracle=llm", "llm.oracle.model=HuggingFaceTB/SmolLM2-135M-Instruct", "llm.oracle.max_tokens=4"]
    settings = [*oracle, "llm.oracle.temperature=0.3", "rollout.max_failed_share=1", "steps=10000", "eval.every=0"]
    with started(tmp_path / "log", "train", "demo", *SMALL, *settings, "--out", out, command=warm(vllm=True)) as run:
        until(lambda: "step 3/" in run.log.read_text(), run)
        pools = here("status", out, "--json").json()["pools"]
        run.terminate()
        assert run.wait(300) == 143
    actors = [pools[name]["actors"][0] for name in ("replicas", "llm.oracle", "sandboxes")]
    assert len({own["pid"] for own in actors}) == 3 and all(own["turns"] for own in actors)
    turns = [turn for group in groups(out) for episode in group.episodes for turn in episode.turns if turn.replies]
    assert {"Yes.", "No."} & {message["content"] for turn in turns for message in turn.observation}
    assert any(line["grad_norm"] for line in metrics(out))


def test_one_role_is_behind_vllms_openai_server_and_another_in_a_vllm_pool(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = os.environ | ENVIRONMENT | CPU_ENVIRONMENT | {"VLLM_LOGGING_LEVEL": "INFO", "SERVER_KEY": "sk-1234"}
    command = [python(vllm=True), "-m", "vllm.entrypoints.openai.api_server", "--model", MODELS / "starter"]
    serving = ["--served-model-name=served", "--host=127.0.0.1", f"--port={port}", "--api-key=sk-1234"]
    user = ["llm.user.model=served", f"llm.user.url=http://127.0.0.1:{port}/v1", "llm.user.key=SERVER_KEY"]
    judge = ["llm.judge.model=builtin:starter", "llm.judge.engine=vllm", "llm.judge.max_tokens=4"]
    talks = Path(faults.__file__).with_name("talks.py")
    settings = [f"env.name={talks}:Interview", "env.roles=judge,user", *user, "llm.user.max_tokens=4", *judge]
    arguments = [*serving, "--dtype=float32", "--enforce-eager"]
    with started(tmp_path / "log", *arguments, command=command, env=variables) as server:
        until(lambda: "startup complete" in server.log.read_text(), server)
        try:
            environment = os.environ | {"SERVER_KEY": "sk-1234"}
            out = ["--out", tmp_path / "run", "--json"]
            result = forked("train", "demo", *SMALL, *settings, *out, vllm=True, env=environment)
        finally:
            server.terminate()  # It takes its engine with it.
            server.wait(120)
    assert result.json()["failed_episodes"] == 0
    assert server.log.read_text().count('/v1/chat/completions HTTP/1.1" 200') >= 2 * (2 * 12 + 2 * 8)
    replies = groups(tmp_path / "run")[0].episodes[0].turns[0].replies
    assert [own["llm"] for own in replies] == ["judge", "user"]
    assert all(own["content"] and 0 < own["completion_tokens"] <= 4 for own in replies)


def test_on_a_cluster_a_replica_dies_in_a_broadcast_and_then_the_others_engine(tmp_path):
    """The weights go over a stand-in for NCCL, in which the learner and the survivor would wait for ever."""
    out, folder = tmp_path / "shared" / "run", tmp_path / "faults"
    env = fake_nccl.variables(tmp_path / "nccl") | {"FAULTS": str(folder), "RAY_worker_niceness": "0"}
    faults.plant(folder, out, "replica_receive", 2)
    settings = [
        "rollout.engine=vllm",
        "rollout.replicas=2",
        "rollout.max_lag=1",
        "steps=10000",
        "eval.every=0",
        COUNTED,
    ]
    settings += ["learner.lr=1e-5", "rollout.groups=2", "rollout.group_size=2"]

    def replicas_after(restarts):
        pool = here("status", out, "--json").json()["pools"]["replicas"]
        serving = [own["turns"] for own in pool["actors"] if own["state"] == "serving"]
        return serving if pool["restarts"] == restarts and len(serving) == 2 else None

    with Cluster(tmp_path, [{}, {}], env, python(vllm=True)) as cluster:
        arguments = ["train", "demo", *SMALL, *settings, "--address", cluster.address, "--out", out]
        head = cluster.hosts[0]
        command = [*head.command, *warm("-m", "support.faults", vllm=True)]
        with started(tmp_path / "log", *arguments, command=command) as run:
            until(lambda: "broadcast broke" in run.log.read_text(), run)
            until(lambda: replicas_after(1), run)
            processes = [own for host in cluster.hosts for own in host.processes()]
            engines = [own for own in processes if own.info["name"].startswith("VLLM::Engine")]
            assert len(engines) == 2
            min(engines, key=lambda own: own.create_time()).kill()
            before = until(lambda: replicas_after(2), run)
            until(lambda: all(map(operator.gt, replicas_after(2), before)), run)
            assert here("status", out, "--json").json()["pools"]["learner"]["restarts"] == 0
            next(own for own in head.processes() if "support.faults" in own.info["cmdline"]).terminate()
            assert run.wait(300) == 143
    assert_each_group_was_trained_once(out, metrics(out)[-1]["step"], 2)
