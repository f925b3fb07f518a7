"""The configuration, the rules and the dashboard, against real Prometheus."""

import json
import math
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from counterturn.cluster.monitoring.alarms import ALARMS

from support.commands import SMALL
from support.warm import warm

DEPLOY = Path(__file__).parents[2] / "deploy"
CASES = Path(__file__).with_name("alerts.yml")
RULES = [rule for group in yaml.safe_load((DEPLOY / "rules.yml").read_text())["groups"] for rule in group["rules"]]


@pytest.fixture
def promtool():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        pytest.skip("Needs prometheus and promtool")

    def run(*arguments, page=None):
        done = subprocess.run(["promtool", *arguments], input=page, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.mark.cluster
def test_promtool_accepts_the_files_and_the_alerts_fire_when_they_should(promtool):
    promtool("check", "config", DEPLOY / "prometheus.yml")
    promtool("check", "rules", "--lint-fatal", DEPLOY / "rules.yml")
    promtool("test", "rules", CASES)


def test_each_alert_has_a_case_that_fires_and_one_that_is_quiet():
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    covered = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert covered == {(rule["alert"], fires) for rule in RULES if "alert" in rule for fires in (True, False)}


@pytest.mark.parametrize("alarm", ALARMS, ids=lambda alarm: alarm.metric)
def test_the_alerts_have_the_trainers_thresholds(alarm):
    limit = f"> {alarm.factor} * min_over_time(run:counterturn_{alarm.metric}:median30m[7d]) + {alarm.margin}"
    assert any(rule["expr"].endswith(limit) for rule in RULES)


def queries(run):
    """Every query of the dashboard and of the rules, and each name in them alone, since `or` can hide a wrong one."""
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    shown = [target["expr"] for panel in panels for target in panel["targets"]]
    found = [query.replace("$run", run).replace("$window", "10m") for query in shown]
    # A comparison gives 0 or 1 where it would filter, and the run is too young to look an hour back.
    found += [rule["expr"].replace(" > ", " > bool ").replace("offset 1h", "offset 1s") for rule in RULES]
    return found + sorted(set(re.findall(r"[\w:]*counterturn_[\w:]+", " ".join(found))))


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as reply:
        return reply.read().decode()


def api(server, path, **parameters):
    return json.loads(get(f"http://{server}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]


def has_data(server, query):
    return any(math.isfinite(float(series["value"][1])) for series in api(server, "query", query=query)["result"])


@contextmanager
def started(command, log, pattern):
    """Gives the pattern's group once the process has printed it."""
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 600
        while not (found := re.search(pattern, log.read_text(), re.DOTALL)):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield found.group(1)
    finally:
        process.terminate()
        try:
            process.wait(120)
        finally:
            process.kill()


def prometheus(folder, target):
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "rules.yml", folder)
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    ready = r'Listening on"? address=(127\.0\.0\.1:\d+).*Server is ready'
    return started(["prometheus", *flags, "--web.listen-address=127.0.0.1:0"], folder / "prometheus.log", ready)


@pytest.mark.cluster
def test_every_query_has_data_from_a_live_run(promtool, tmp_path):
    train = [*warm(), "train", "demo", *SMALL, "steps=10000", "checkpoint.every=2", "--out", tmp_path / "watched"]
    with (
        started(train, tmp_path / "train.log", r"http://(127\.0\.0\.1:\d+)/metrics.*step 3/") as target,
        prometheus(tmp_path, target) as server,
    ):
        empty, deadline = queries("watched"), time.monotonic() + 180
        while (empty := [query for query in empty if not has_data(server, query)]) and time.monotonic() < deadline:
            time.sleep(1)
        assert empty == []
        promtool("check", "metrics", page=get(f"http://{target}/metrics"))

        (group,) = api(server, "rules")["groups"]
        assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)
        variables = json.loads((DEPLOY / "grafana.json").read_text())["templating"]["list"]
        (choice,) = (variable["query"] for variable in variables if variable["name"] == "run")
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", choice).groups()
        assert api(server, f"label/{label}/values", **{"match[]": metric}) == ["watched"]
        assert [query for query in queries("another") if "another" in query and has_data(server, query)] == []
