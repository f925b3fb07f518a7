"""Evaluations on the page: their tasks, one task through a run, and two checkpoints side by side."""

import hashlib

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer import export, held_out
from counterturn.cluster.viewer.overview import overview
from counterturn.envs.data.store import ROW_GROUP

from support.browsing import both, cells, go
from support.commands import here
from support.evaluated import add_evaluation, evaluated_run, game
from support.viewing import STORED, episode, new_run, turn

MARKUP = "<script>ran=1</script><img src=x onerror='ran=1'>"
PICTURE = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c4890000000d4944415478da63fccfc0500f000485018084a9"
    "8c210000000049454e44ae426082"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return evaluated_run(tmp_path_factory.mktemp("evaluated"))


@pytest.fixture(scope="module")
def demonstrated(tmp_path_factory):
    out = tmp_path_factory.mktemp("demonstrated")
    return RunFolder(out), here("eval", "demo", "eval.episodes=6", "--demonstrator", "--out", out, "--json").json()


@pytest.fixture(scope="module")
def tab(demonstrated, browser):
    """After `demonstrated`, since nothing can be played while Playwright's event loop holds this thread."""
    return browser.new_page()


def tasks(page):
    return [row[0] for row in cells(page, ".tasks tbody tr")]


def test_a_run_of_100_000_held_out_episodes_is_read_a_little_at_a_time(tmp_path, monkeypatch):
    run = new_run(tmp_path)
    add_evaluation(run, 0, *[[game("a dog")] * 4] * 125)
    for step in range(1, 200):
        run.evaluation_file(step).hardlink_to(run.evaluation_file(0))
        run.record({"step": step, "eval_success": 0.0, "eval_episodes": 500})
    reads = []

    class Counting(pq.ParquetFile):
        def read(self, columns):
            reads.append((self.metadata.num_rows, columns))
            return super().read(columns)

        def read_row_groups(self, chosen, columns):
            reads.append((ROW_GROUP * len(chosen), columns))
            return super().read_row_groups(chosen, columns)

    monkeypatch.setattr(pq, "ParquetFile", Counting)
    assert len(overview(run)["evaluations"]) == 200
    assert reads == []
    assert len(held_out.outcomes(run, 199)) == 125
    assert len(held_out.history(run, 77)) == 200
    assert [rows for rows, _ in reads] == [500] + [ROW_GROUP] * 200
    assert not any("prompt" in columns or "turns.list.element.message" in columns for _, columns in reads)

    reads.clear()
    assert here("view", tmp_path, "--export", tmp_path / "run.html", "--groups", "2", "--json").json()["held_out"] == 4
    read = sum(rows for rows, columns in reads if columns != [])
    assert read == 500 * held_out.EXPORTED_EVALUATIONS + 4 * ROW_GROUP


def test_an_export_holds_only_the_held_out_episodes_that_match_and_fit(run, tmp_path, monkeypatch):
    def exported(name, *options):
        here("view", run.path, "--export", tmp_path / name, "--json", *options).json()
        text = (tmp_path / name).read_text()
        return {guess for guess in ("dog", "cat", "owl", "bat", "fox") if f" {guess}, then" in text}

    assert exported("few", "--groups", "2") == {"dog", "cat", "owl", "bat"}
    assert exported("part", "--part", "quiz") == {"owl", "bat", "fox"}
    assert exported("won", "--step", "4", "--outcome", "success") == {"cat", "fox"}
    monkeypatch.setattr(export, "MOST_BYTES", 10)
    assert exported("small") == set()


@pytest.mark.slow
@both
def test_a_held_out_point_opens_its_tasks_beside_the_first_evaluations(show, run, exported):
    page = show(run, exported=exported)
    page.locator(".chart", has_text="success").locator("svg").press("Enter")
    assert [row[:7] for row in cells(page, ".tasks tbody tr")] == [
        ["10", "maze", "no success", "success", "newly won", "0 → 1", "2 → 2"],
        ["11", "quiz", "success", "no success", "newly lost", "1 → 0", "2 → 2"],
        ["12", "maze", "no success", "no success", "higher reward", "0.25 → 0.5", "2 → 2"],
        ["13", "quiz", "success", "success", "", "1 → 1", "2 → 2"],
        ["14", "maze", "no success", "failed", "", "0 → \N{EN DASH}", "2 → \N{EN DASH}"],
    ]
    expect(page.locator(".tally p")).to_have_text("Success 0.4 at step 0 (2 of 5) → 0.4 at step 4 (2 of 5)")
    expect(page.locator("nav [aria-current]")).to_contain_text("Held out")

    page.click(".tally a:has-text('Newly lost')")
    expect(page.locator(".tasks tbody a")).to_have_text(["11"])
    page.reload()
    expect(page.locator(".tasks tbody a")).to_have_text(["11"])
    go(page, "held-out", step=2, against=4, part="maze", outcome="no-success", change="lost")
    assert tasks(page) == ["10"]
    page.select_option("[name=against]", "none")
    expect(page.locator(".tasks tbody a")).to_have_text(["10", "12", "14"])


@pytest.mark.slow
@both
def test_a_task_is_followed_through_the_run_and_its_episodes_differ_where_they_are_marked(show, run, exported):
    page = show(run, "held-out", exported)
    page.locator(".tasks a").first.press("Enter")
    stops = ["step 0no successreward 0", "step 2no successreward 0", "step 4successreward 1"]
    expect(page.locator(".timeline a")).to_have_text(stops)
    expect(page.locator(".sides h2")).to_have_text(["step 0", "step 4"])
    expect(page.locator(".shared .spoken .text")).to_have_text(["Is it alive?"])
    expect(page.locator(".parting")).to_have_text("They differ from turn 2 on")
    expect(page.locator(".sides mark")).to_have_text(["dog", "cat"])

    page.click("a:has-text('Next')")
    expect(page.locator("h1")).to_contain_text("Task 11 of quiz")
    page.click(".timeline a:has-text('step 2')")
    if exported:
        expect(page.locator(".empty")).to_have_text(
            "This file holds the episodes of this task only at step 0 and step 4."
        )
    else:
        expect(page.locator(".shared")).to_have_count(2)
    go(page, "task", group=4, step=4)
    expect(page.locator(".sides .cause").last).to_have_text("The sandbox died")

    page.set_viewport_size({"width": 360, "height": 640})
    for view in ("held-out", "task"):
        go(page, view, group=0)
        page.wait_for_selector(".tasks, .sides")
        assert page.eval_on_selector(".sheet", "sheet => sheet.scrollWidth") <= 360


@pytest.mark.slow
@both
def test_attempts_are_chosen_to_show_the_change_and_their_text_and_images_are_safe(show, tmp_path, exported):
    run = new_run(tmp_path / "run")
    name = f"{hashlib.sha256(PICTURE).hexdigest()[:32]}-1x1.png"
    call = {"function": {"name": "look", "arguments": MARKUP}}
    seen = turn("", message={"role": "assistant", "content": MARKUP, "tool_calls": [call]}, info={MARKUP: MARKUP})
    seen.observation = [{"role": "tool", "content": MARKUP, "images": [name]}]
    add_evaluation(run, 0, [game("a cat", True), episode(seen, prompt=MARKUP, cause=MARKUP), game("a dog")])
    add_evaluation(run, 1, [episode(seen), game("a cat", True), episode(seen, images={name: PICTURE}, success=True)])
    page = show(run, "held-out", exported)
    assert cells(page, ".tasks tbody tr")[0][1:4] == ["1 of 3", "2 of 3", "newly won"]
    expect(page.locator(".glimpse").last).to_contain_text(MARKUP)

    page.click(".tasks a")
    expect(page.locator(".attempt[aria-pressed=true]")).to_have_text(["2", "2 ✓"])
    page.get_by_label("Attempt 3 at step 1").press("Enter")
    page.reload()
    expect(page.locator(".attempt[aria-pressed=true]")).to_have_text(["2", "3 ✓"])
    expect(page.locator(".sides img")).to_have_js_property("naturalWidth", 1)
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 1, 2]


@pytest.mark.slow
def test_a_live_run_gains_evaluations_and_a_long_list_keeps_its_place(show, tmp_path):
    run = new_run(tmp_path)
    page = show(run, "held-out")
    expect(page.locator(".empty")).to_have_text("This run has had no evaluation.")
    add_evaluation(run, 0, *[[game("a dog", task=f"animal {number}")] for number in range(130)])
    page.click("button:has-text('More')")
    page.locator(".tasks a", has_text="139").click()
    page.wait_for_selector(".sides")
    page.go_back()
    expect(page.locator(".tasks tbody tr").last).to_be_in_viewport()
    expect(page.locator(".tasks tbody tr").last).to_contain_text("Hint: animal 129")

    add_evaluation(run, 5, [game("a cat", True)], eval_episodes=130)
    expect(page.locator("[name=step] option")).to_have_text(["step 0", "step 5"])
    expect(page.locator(".tasks tbody tr").last).to_be_in_viewport()
    page.select_option("[name=step]", "5")
    expect(page.locator(".caution")).to_have_text("Only 1 of this evaluation's 130 episodes were kept.")

    run.evaluation_file(0).write_bytes(b"PAR1")
    go(page, "task", group=0, step=5, against="none")
    expect(page.locator(".timeline a").first).to_have_text("step 0damaged")
    go(page, "held-out", step=0)
    expect(page.locator(".error")).to_contain_text("step-000000.parquet")
    go(page, "held-out", step=3)
    expect(page.locator(".empty")).to_contain_text("Step 3 was not evaluated")


@pytest.mark.slow
def test_an_older_run_says_that_it_kept_none(show):
    page = show(RunFolder(STORED / "run-1"), "held-out")
    expect(page.locator(".empty")).to_contain_text("This run has no held-out episodes. An earlier release kept only")


@pytest.mark.slow
@both
def test_the_folder_of_an_evaluation_opens_on_its_tasks(show, demonstrated, exported):
    folder, result = demonstrated
    page = show(folder, exported=exported)
    assert len(tasks(page)) == 6
    expect(page.locator(".tally")).to_contain_text(f"({round(6 * result['success'])} of 6)")
    expect(page.locator("header")).to_contain_text("the demonstrator on akinator")
    page.locator(".tasks a").first.click()
    expect(page.locator(".sides .cell").first).to_contain_text("Turn 1")
