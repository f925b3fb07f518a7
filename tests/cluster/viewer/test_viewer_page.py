"""The viewer's page, served and exported, in Chromium."""

import math

import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer

from counterturn.cluster.config.loader import MODELS
from counterturn.cluster.store.control_files import ControlFiles
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.data.store import read_episodes

from support.browsing import both, cells, figure, go
from support.viewing import FILTERS, STORED, add_step, episode, group, mixed_run, new_run, turn

pytestmark = pytest.mark.slow

MARKUP = "<script>ran=1</script><img src=x onerror='ran=1'><!--<script>{held}&lt;"


@both
def test_markup_stays_text_wherever_a_run_can_put_it(show, tmp_path, exported):
    def marked(place):
        return f"{place}{MARKUP}"

    name = "<img src=x onerror='ran=1'><!--<script>"
    run = new_run(tmp_path / name, parts=[marked("part")], method=marked("method"))
    call = {"function": {"name": marked("tool"), "arguments": marked("arguments")}}
    message = {"role": marked("role"), "content": marked("action"), "tool_calls": [call]}
    info = {marked("key"): marked("info"), "nan": math.nan}
    first = turn("", marked("observation"), message=message, guidance=marked("guidance"), info=info)
    ids = Tokenizer.from_file(str(MODELS / "starter" / "tokenizer.json")).encode(MARKUP).ids
    origin = {"method": "fork", "turn": 0, "label": marked("label")}
    branch = episode(turn(marked("branch")), origin=origin, end="failed", cause=marked("fault"))
    details = {
        "evidence": [{"tool": marked("kind"), "id": marked("unit"), "delta": 0.5, "kept": True}],
        "next_action": {"with": [-1.0] * len(ids), "without": [-math.inf] * len(ids)},
        "own_evidence": marked("detail"),
    }
    parts = {marked("share"): 1.0, "__proto__": 2.0, "endless": math.inf}
    credits = [[{"advantage": 1.0, "parts": parts, "details": details}, {"advantage": 0.0, "parts": {}}], []]
    played = episode(first, turn(marked("last"), action=ids), prompt=marked("prompt"), branches=[branch])
    failed = episode(end="failed", cause=marked("cause"))
    add_step(run, 1, group(played, failed, credits=credits, part=marked("part")), **{marked("metric"): 1})

    def holds(selector, *places):
        page.wait_for_selector(selector)
        text = page.locator("header").text_content() + page.locator("main").text_content()
        assert name in text and [place for place in places if marked(place) not in text] == []
        assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]

    page = show(run, exported=exported)
    page.click("summary:has-text('Parts of the mixture')")  # The metric's name has a slash.
    holds(".chart:has-text('metric')", "method", "metric")
    go(page, "episodes")
    holds("tbody tr", "part", "last", "cause")
    go(page, "episodes", text=MARKUP)
    holds("mark", "guidance")
    go(page, "group", step=1, group=0)
    holds(".panel h2", "prompt", "role", "action", "tool", "arguments", "observation", "guidance", "key", "info")
    holds(".panel h2", "label", "branch", "fault", "kind", "unit", "detail", "share", "cause", "part")
    assert page.locator(".tokens").text_content() == MARKUP
    assert ["__proto__", "", "2"] in cells(page, ".parts tr")
    page.click(".map button >> nth=1")
    expect(page.locator(".panel .cause")).to_have_text(marked("cause"))
    go(page, "group", step=1, group=MARKUP)
    expect(page.locator(".error")).to_contain_text("<script>ran=1</script>")


@both
def test_filters_find_the_same_episodes_and_lead_to_their_group(show, tmp_path, exported):
    page = show(mixed_run(tmp_path / "run"), "episodes", exported)
    for wanted, found in FILTERS:
        go(page, "episodes", **wanted)
        expect(page.locator(".foot")).to_contain_text(
            "no more" if found else "no such episode" if exported else "No episode"
        )
        rows = cells(page, "tbody tr") if found else []
        assert [(int(row[0]), int(row[4]) - 1) for row in rows] == found, wanted

    page.click("nav a:has-text('Faults')")
    expect(page.locator("td.cause")).to_have_text(["The sandbox died"] * 3)
    page.fill("[name=step]", "2")
    page.select_option("[name=part]", "quiz")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.click("td.cause")
    expect(page.locator("h1")).to_have_text(f"Step 2 / Group {2**60 + 2}")
    expect(page.locator(".panel .cause")).to_have_text("The sandbox died")
    page.click("text=Previous")
    expect(page.locator(".columns .guidance")).to_have_text("Think twice")
    if exported:
        expect(page.locator("#notice")).to_contain_text(
            "6 groups, of steps 1\u20133. It was exported with a limit of 32 groups"
        )


def test_a_search_goes_on_through_pages_that_find_nothing(show, tmp_path, monkeypatch):
    monkeypatch.setattr("counterturn.cluster.viewer.listing.PAGE_FILES", 1)
    page = show(mixed_run(tmp_path), "episodes?text=won+1")
    expect(page.locator(".foot")).to_have_text("1 episode of the 12 looked through. There are no more.")


@pytest.mark.parametrize("path", sorted(STORED.glob("run-*")), ids=lambda path: path.name)
def test_every_stored_run_opens(show, path):
    run = RunFolder(path)
    stored = [group for file in run.episode_files() for group, _ in read_episodes(file)]
    page = show(run)
    expect(page.locator(".chart .name").first).to_have_text("success")
    go(page, "episodes")
    expect(page.locator("tbody tr")).to_have_count(sum(len(group.episodes) for group in stored))
    go(page, "group", step=1, group=stored[0].id)
    expect(page.locator(".turn")).to_have_count(sum(len(episode.turns) for episode in stored[0].episodes))
    untrained = sum(not turn.trained for episode in stored[0].episodes for turn in episode.turns)
    expect(page.locator(".turn .head", has_text="not trained")).to_have_count(untrained)
    page.eval_on_selector_all(".turn", "all => all.forEach(node => node.click())")
    expect(page.locator(".panel h2")).to_contain_text(f"Episode {len(stored[0].episodes)}")


def test_a_branch_stands_beside_the_turns_that_it_replaces(show, tmp_path):
    def branch(reward, *actions):
        return episode(*map(turn, actions), reward=reward, origin={"method": "fork", "turn": 1})

    branches = [branch(1.0, "b2", "b3", "b4"), branch(0.5, "c2"), branch(9.0)]
    branches[-1].end = "failed"
    forked = episode(*map(turn, ["a1", "a2", "a3"]), branches=branches)
    add_step(run := new_run(tmp_path), 1, group(episode(turn("plain")), forked))
    page = show(run, "group?step=1&group=0")  # It opens at the first turn that has a counterfactual.
    assert cells(page, ".beside tr")[1:-1] == [["2", "a2", "b2"], ["3", "a3", "b3"], ["4", "", "b4"]]
    assert cells(page, ".arms tr")[1][2] == "0.75"
    page.click(".pill >> nth=1")
    assert cells(page, ".beside tr")[1:-1] == [["2", "a2", "c2"], ["3", "a3", ""]]


@both
def test_snapshots_show_with_their_delta(show, exported):
    run = RunFolder(STORED / "run-4")
    played, credits = list(read_episodes(run.episode_file(2, 0)))[-1]
    index, at = next(
        (index, at)
        for index, turns in enumerate(credits)
        for at, turn in enumerate(turns)
        if any(unit["delta"] for unit in turn.get("details", {}).get("evidence", ()))
    )
    (unit,), (name,) = (
        credits[index][at]["details"]["evidence"],
        played.episodes[index].turns[at].observation[0]["images"],
    )
    page = show(run, f"group?step=2&group={played.id}&episode={index}&turn={at}", exported)
    row = cells(page, ".evidence tr")[1]
    assert (row[0], figure(row[3])) == (unit["id"], unit["delta"])
    page.click(".panel img")
    size = page.eval_on_selector(
        "dialog img", "image => image.decode().then(() => `-${image.naturalWidth}x${image.naturalHeight}.`)"
    )
    assert size in name


def test_an_sft_folder_shows_its_curve(show, tmp_path):
    run = new_run(tmp_path, "sft")
    for step, loss in enumerate([3.0, 2.0, 0.5], 1):
        run.record({"step": step, "loss": loss})
    page = show(run)
    expect(page.locator(".readout")).to_have_text("training 0.5 at step 3")
    heights = [float(point.split(",")[1]) for point in page.get_attribute(".series polyline", "points").split()]
    assert (heights[2] - heights[1]) / (heights[1] - heights[0]) == pytest.approx(1.5, abs=0.01)
    expect(page.locator("nav a")).to_have_text(["Curves"])


def test_counts_have_whole_ticks_and_attempts_a_section(show, tmp_path):
    run = new_run(tmp_path)
    for step in (1, 2):
        run.record({"step": step, "tied_groups": step - 1, "eval_pass@2": 0.5, "eval_pass^2": 0.25})
    page = show(run)
    expect(page.locator(".section > summary")).to_have_text(["Learning1 curve", "Several attempts2 curves"])
    expect(page.locator(".chart text[text-anchor=end]")).to_have_text(["0", "1"])


def test_the_page_follows_a_live_run_through_a_resume(show, tmp_path):
    run = new_run(tmp_path)
    page = show(run)
    expect(page.locator(".empty")).to_contain_text("no step yet")
    with ControlFiles(tmp_path).held():
        add_step(run, 1, group(episode(turn("first try"))))
        expect(page.locator(".readout")).to_have_text("training 0.1 at step 1")
        expect(page.locator("header .badge")).to_have_text("live")
    page.click(".chart svg")
    page.click("td:has-text('first try')")
    expect(page.locator(".turn")).to_contain_text("first try")
    run.rewind()
    expect(page.locator("main")).to_contain_text("Step 1 has no group 0")
    go(page, "episodes")
    expect(page.locator(".foot")).to_contain_text("No episode")
    add_step(run, 1, group(episode(turn("second try"))))
    expect(page.locator("td.preview")).to_have_text("second try")
    expect(page.locator("header .badge")).to_have_count(0)
