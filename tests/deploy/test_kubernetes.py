"""The image's inputs and the RayJob. Nothing here builds an image or speaks to Kubernetes."""

import os
import re
import shlex
import subprocess
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft4Validator

from counterturn.actors.inference.actor import Replica
from counterturn.actors.learner.actor import LearnerActor
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.jobs.submit import STOP_SECONDS

ROOT = Path(__file__).parents[2]
MANIFEST = (ROOT / "deploy" / "rayjob.yaml").read_text()
JOB, SERVICE = (own["spec"] for own in yaml.safe_load_all(MANIFEST))
CLUSTER = JOB["rayClusterSpec"]
PODS = [group["template"]["spec"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]
HEAD, GPU_POD, _ = PODS
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()


def closed(schema):
    """Kubernetes drops the fields that a schema does not name. This makes them errors."""
    if "properties" in schema:
        fields = {name: closed(own) for name, own in schema["properties"].items()}
        return schema | {"properties": fields, "additionalProperties": False}
    inner = [key for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)]
    return schema | {key: closed(schema[key]) for key in inner}


@pytest.fixture(scope="module")
def faults():
    if not (path := os.environ.get("RAYJOB_CRD")):
        pytest.skip("Set RAYJOB_CRD to the path of KubeRay's ray.io_rayjobs.yaml")
    crd = yaml.safe_load(Path(path).read_text())["spec"]
    schemas = {(f"{crd['group']}/{own['name']}", crd["names"]["kind"]): own["schema"] for own in crd["versions"]}

    def check(text):
        job = next(yaml.safe_load_all(text))
        schema = closed(schemas[job["apiVersion"], job["kind"]]["openAPIV3Schema"])
        return [error.message for error in Draft4Validator(schema).iter_errors(job)]

    return check


def test_the_job_fits_the_crd(faults):
    assert faults(MANIFEST) == []


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("backoffLimit", "backofLimit", "backofLimit"),
        ("claimName: counterturn-runs", "claimName: counterturn-runs, readonly: true", "readonly"),
        ("mode: token", "mode: tokens", "tokens"),
        ('num-cpus: "0"', "num-cpus: 0", "string"),
    ],
)
def test_a_wrong_field_does_not(faults, right, wrong, named):
    assert any(named in fault for fault in faults(MANIFEST.replace(right, wrong)))


def test_the_entry_point_fits_the_cluster():
    _, _, name, _, out, *overrides = shlex.split(JOB["entrypoint"])
    recipe = load_recipe(name, overrides)
    gpus = sum(
        group["replicas"] * group["template"]["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu", 0)
        for group in CLUSTER["workerGroupSpecs"]
    )
    assert gpus == recipe.learner.ranks + recipe.rollout.replicas * recipe.rollout.tensor_parallel
    assert [recipe.metrics.port] == [port["port"] for port in SERVICE["ports"]]
    assert SERVICE["selector"] == CLUSTER["headGroupSpec"]["template"]["metadata"]["labels"]
    assert f"ray=={CLUSTER['rayVersion']}" in (ROOT / "deploy" / "constraints.txt").read_text().split()

    claims = yaml.safe_load_all((ROOT / "deploy" / "volumes.yaml").read_text())
    shared = {claim["metadata"]["name"] for claim in claims if claim["spec"]["accessModes"] == ["ReadWriteMany"]}
    for pod in PODS:
        (container,) = pod["containers"]
        env = {own["name"]: own["value"] for own in container["env"]}
        volumes = {own["name"] for own in pod["volumes"] if own["persistentVolumeClaim"]["claimName"] in shared}
        mounted = {own["mountPath"] for own in container["volumeMounts"] if own["name"] in volumes}
        assert {str(Path(out).parent), env["HF_HOME"], str(Path(env["VLLM_CACHE_ROOT"]).parent)} <= mounted


def test_a_pod_that_asks_for_no_gpu_offers_ray_none():
    for group, pod in zip((CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]), PODS, strict=True):
        asks = "nvidia.com/gpu" in pod["containers"][0]["resources"]["limits"]
        assert group["rayStartParams"].get("num-gpus") == (None if asks else "0")


def test_every_way_of_stopping_leaves_time_for_a_step_and_two_checkpoints_on_a_slow_disk():
    """One checkpoint may be under way already. Each has Qwen3-8B's weights and Adam's two moments in float32."""
    needed = 300 + 2 * 8.2e9 * 12 / 150e6
    env = {variable["name"]: variable["value"] for variable in HEAD["containers"][0]["env"]}
    (slurm,) = re.findall(r"#SBATCH --signal=B:USR1@(\d+)", (ROOT / "deploy" / "slurm.sh").read_text())
    grace = [pod["terminationGracePeriodSeconds"] for pod in (HEAD, GPU_POD)]
    assert min(int(env["RAY_JOB_STOP_WAIT_TIME_S"]), int(slurm), STOP_SECONDS, *grace) >= needed


@pytest.mark.parametrize(
    ("title", "waits"), [(f"ray::{LearnerActor.__name__}.save", 2), (f"ray::{Replica.__name__}", 2), ("ray::IDLE", 0)]
)
def test_a_deleted_gpu_pod_stays_for_as_long_as_the_runs_actors_and_no_longer(tmp_path, title, waits):
    (tmp_path / "processes").write_text(f"{title}\n{title}\nraylet\n")
    for name, line in {"pgrep": 'grep -qE "$2" processes', "sleep": "sed -i 1d processes; echo waited"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    hook = GPU_POD["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(hook, cwd=tmp_path, env=env, timeout=120).count(b"waited") == waits


def test_the_gpu_pods_ask_for_rdma():
    (container,) = GPU_POD["containers"]
    assert any(name.startswith("rdma/") for name in container["resources"]["limits"])
    assert "IPC_LOCK" in container["securityContext"]["capabilities"]["add"]
    assert "libibverbs1" in DOCKERFILE


def test_every_pod_and_the_submitter_can_pull_the_image():
    submitter = JOB["submitterPodTemplate"]["spec"]
    assert submitter["restartPolicy"] == "Never"  # A Job takes no default.
    for pod in (*PODS, submitter):
        assert pod["imagePullSecrets"] == [{"name": "counterturn-registry"}]
        assert pod["containers"][0]["image"] == HEAD["containers"][0]["image"]


@pytest.mark.vllm
def test_the_image_has_vllms_kernels_and_its_cache_under_names_that_vllm_knows():
    if not (spec := find_spec("vllm")):
        pytest.skip("Needs vLLM's source")
    source = Path(spec.origin).parent
    (command,) = re.findall(r"VLLM_TARGET_DEVICE=cpu vllm ([\w-]+)", DOCKERFILE.partition("\nUSER ")[0])
    assert f'name = "{command}"' in (source / "entrypoints/cli/download_kernels.py").read_text()
    assert "VLLM_CACHE_ROOT=/cache/" in DOCKERFILE
    for variable in re.findall(r"VLLM_\w+", DOCKERFILE + MANIFEST):
        assert f'"{variable}"' in (source / "envs.py").read_text()


def test_the_image_gets_all_that_the_package_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"], "pyproject.toml"}
    assert needed <= {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
