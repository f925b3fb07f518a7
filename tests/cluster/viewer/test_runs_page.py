"""Several runs in one view."""

import json
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.runs import Runs

from support.browsing import both, cells
from support.commands import here
from support.evaluated import add_evaluation, evaluated_run, game
from support.made_up_runs import write_run
from support.viewing import add_step, group, new_run

MARKUP = "<img><script>ran=1"


def write_sweep(path):
    """InfoPO's second seed is unfinished. The methods also differ in a key that their names need not show."""
    for seed, values in ((1, [0.1, 0.2, 0.3]), (2, [0.1, 0.4, 0.7])):
        write_run(path / f"grpo,seed={seed}", values, f"seed={seed}", "learner.lr=0.1")
    for seed, values in ((1, [0.1, 0.5, 0.9]), (2, [0.1, 0.7])):
        write_run(
            path / f"infopo,seed={seed}", values, "credit.method=infopo", f"seed={seed}", "learner.lr=0.2", "steps=4"
        )
    return path


def opened(show, path, exported=False):
    return show(SimpleNamespace(path=path) if exported else Runs([path]), exported=exported)


def success(page):
    return page.locator(".chart", has_text="held-out success")


def test_20_runs_of_100_000_episodes_open_without_reading_one_and_only_a_changed_run_is_read_again(
    tmp_path, monkeypatch
):
    add_step(model := new_run(tmp_path / "model"), 1, group(*[game("a cat")] * 125))
    for number in range(20):
        run = RunFolder(write_run(tmp_path / "sweep" / str(number), [0.5] * 41, f"seed={number}", every=20))
        for step in range(1, 801):
            run.episode_file(step, 0).hardlink_to(model.episode_file(1, 0))
    read, real = [], RunFolder.lines
    monkeypatch.setattr(RunFolder, "lines", lambda run: read.append(run.path.name) or real(run))
    monkeypatch.setattr(pq, "ParquetFile", None)

    runs = Runs([tmp_path / "sweep"])
    assert [len(group["runs"]) for group in runs.overview()["groups"]] == [20]
    assert [len(points) for _, points in runs.metric("episodes")] == [800] * 20
    assert len(read) == 20
    before = runs.stamp()
    run.record({"step": 801, "episodes": 7})
    assert runs.stamp() != before
    assert sum(points[-1] == [801, 7] for _, points in runs.metric("episodes")) == 1
    assert read[20:] == ["19"]

    thinned = [points for _, points in runs.metric("episodes", most=50)]
    assert len(thinned[0]) <= 52
    assert len({tuple(step for step, _ in points if step <= 800) for points in thinned}) == 1


def test_view_takes_runs_and_folders_of_them_and_exports_their_curves(tmp_path):
    sweep = write_sweep(tmp_path / "sweep")
    file = tmp_path / "runs.html"
    for arguments, message in (
        ((sweep, tmp_path / "nowhere"), "nowhere is not a run's folder"),
        ((sweep, "--export", file, "--step", "2"), "of a single run"),
        ((sweep, "--export", tmp_path / "nowhere" / "runs.html"), "Cannot write"),
    ):
        refused = here("view", *arguments)
        assert (refused.code, message in refused.err) == (2, True)
    assert here("view", sweep, sweep / "grpo,seed=1", "--export", file, "--json").json()["runs"] == 4
    assert str(tmp_path) not in file.read_text()


def test_an_evaluation_is_drawn_only_among_runs_of_its_environment(tmp_path):
    for name, command, environment in [("a", "train", "maze"), ("b", "eval", "maze"), ("c", "eval", "quiz")]:
        recipe = new_run(tmp_path / name, command).path / "recipe.toml"
        recipe.write_text(recipe.read_text().replace("akinator", environment))
    about = Runs([tmp_path]).overview()
    assert [group["stratum"] for group in about["groups"]] == ["maze", "maze", "quiz"]
    assert about["strata"] == [("maze", "maze"), ("quiz", "quiz")]


@pytest.mark.slow
@both
def test_seeds_are_a_band_and_groups_are_named_by_what_differs(show, tmp_path, exported):
    page = opened(show, write_sweep(tmp_path / "sweep"), exported)
    expect(page.locator("aside li b")).to_have_text(["grpo", "infopo"])
    expect(page.locator(".settings").last).to_have_text("credit.method=infopo learner.lr=0.2")
    expect(page.locator(".members").last).to_have_text("seed 1seed 2 at step 2")
    readings = success(page).locator(".readout > span")
    expect(readings).to_have_text(["grpo 0.5 at step 4", "infopo 0.9 at step 4"])
    success(page).locator("svg").press("ArrowLeft")
    expect(readings).to_have_text(["grpo 0.3 at step 2", "infopo 0.6 at step 2"])
    band, line = (
        success(page).locator(shape).first.get_attribute("points").split() for shape in ("polygon", "polyline")
    )
    low, mean, high = (float(corner.split(",")[1]) for corner in (band[2], line[2], band[3]))
    assert low > high
    assert mean == pytest.approx((low + high) / 2, abs=0.02)

    page.set_viewport_size({"width": 1280, "height": 220})
    page.get_by_label("infopo").press("Space")
    page.keyboard.press("Space")
    expect(page.get_by_label("infopo")).to_be_checked()
    expect(page.get_by_label("infopo")).to_be_in_viewport()
    page.get_by_label("grpo").press("Space")
    page.select_option("[name=seeds]", "apart")
    page.reload()
    expect(readings).to_have_text(["infopo, seed 1 0.9 at step 4", "infopo, seed 2 0.7 at step 2"])
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.eval_on_selector(".sheet", "sheet => sheet.scrollWidth") <= 360


@pytest.mark.slow
def test_a_live_sweep_gains_runs_and_environments_and_outlasts_a_damaged_run(show, tmp_path):
    page = opened(show, sweep := write_sweep(tmp_path / "sweep"))
    expect(page.locator("aside li")).to_have_count(2)
    write_run(tmp_path / "new", [0.25, 0.75], "env.name=longqa", f"credit.method={MARKUP}").rename(sweep / "new")
    page.select_option("[name=stratum]", label="longqa")
    expect(success(page).locator(".readout")).to_have_text(f"{MARKUP} 0.75 at step 2")
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]

    (sweep / "new" / "metrics.jsonl").write_text("{\n")
    expect(page.locator(".caution")).to_contain_text("new/metrics.jsonl, line 1")
    expect(page.locator("aside li b")).to_have_text(["grpo", "infopo"])


@pytest.mark.slow
def test_a_point_opens_its_run_and_a_task_is_put_beside_that_of_another_run(show, tmp_path):
    evaluated_run(tmp_path / "trained")
    served = new_run(tmp_path / "served", parts=("maze", "quiz"))
    (served.path / "run.json").write_text(json.dumps({"format": 1, "command": "eval", "player": "a-large-model"}))
    add_evaluation(served, 0, [game("a cow")], [game("an owl", True)])
    page = opened(show, tmp_path)
    expect(page.locator("aside li").last).to_have_text("servedepisodesa-large-model")
    success(page).locator("svg").press("Enter")
    expect(page.locator("header .run")).to_have_text("trained")

    page.select_option("[name=against]", label="served")
    expect(page.locator(".caution")).to_have_text("3 tasks of these had no twin in served.")
    assert [row[4] for row in cells(page, ".tasks tbody tr")] == ["newly won", "newly lost", "", "", ""]
    page.locator(".tasks a").first.click()
    expect(page.locator(".sides mark")).to_have_text(["cow", "cat"])

    with (served.path / "recipe.toml").open("a") as recipe:
        recipe.write('[eval]\nsplit = "validation"\n')
    page.reload()
    expect(page.locator(".caution")).to_contain_text("other environment settings or data")
    page.click("a:has-text('All runs')")
    expect(page.locator("aside li")).to_have_count(2)
