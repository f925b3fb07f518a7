"""The image's inputs and the RayJob. Nothing here builds an image or speaks to Kubernetes."""

import os
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft4Validator

from counterturn.cluster.config.parse import load_recipe

ROOT = Path(__file__).parents[2]
MANIFEST = (ROOT / "deploy" / "rayjob.yaml").read_text()
JOB, SERVICE = (own["spec"] for own in yaml.safe_load_all(MANIFEST))
CLUSTER = JOB["rayClusterSpec"]
PODS = [group["template"]["spec"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]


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
        assert {str(Path(out).parent), env["HF_HOME"]} <= mounted


def test_a_pod_that_asks_for_no_gpu_offers_ray_none():
    for group, pod in zip((CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]), PODS, strict=True):
        asks = "nvidia.com/gpu" in pod["containers"][0]["resources"]["limits"]
        assert group["rayStartParams"].get("num-gpus") == (None if asks else "0")


def test_the_image_gets_all_that_the_package_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"], "pyproject.toml"}
    assert needed <= {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
