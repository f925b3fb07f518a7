"""That the page in Chromium gives true figures, says what it lacks, and can be read with any pointer or none."""

import json
import re

import pytest
from playwright.sync_api import expect

from support.browsing import both, cells, go, scroll
from support.viewing import add_step, episode, group, mixed_run, new_run, turn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """Success is 0.9, but for 0 at step 501. Every 50th step up to 950 has a held-out value of its own."""
    run = new_run(tmp_path_factory.mktemp("long"))
    lines = [{"step": 0}, *({"step": step, "success": 0.9 * (step != 501)} for step in range(1, 1001))]
    for line in lines[:1000:50]:
        line["eval_success"] = line["step"] / 1000
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return mixed_run(tmp_path_factory.mktemp("mixed"))


def pixels(page, series):
    """The whole pixel of the window at which each point of a chart's series is drawn."""
    script = """line => [...line.points].map(point => point.matrixTransform(line.getScreenCTM()))
        .map(point => [Math.round(point.x), Math.round(point.y)])"""
    return page.locator(".series polyline").nth(series).evaluate(script)


def test_a_chart_gives_each_recorded_value_with_its_own_step(show, long_run):
    page = show(long_run)
    training, held_out = page.locator(".readout > span").first, page.locator(".readout > span").last
    expect(training).to_have_text("training 0.9 at step 1,000")
    expect(held_out).to_have_text("held out 0.95 at step 950")
    points = pixels(page, 0)
    page.mouse.move(points[500][0], points[0][1])
    expect(training).to_have_text("training 0 at step 501")
    for number, point in enumerate(pixels(page, 1)):
        page.mouse.move(*point)
        expect(held_out).to_have_text(f"held out {number / 20:g} at step {50 * number}")


def test_a_chart_is_read_by_keyboard_and_by_finger(show, long_run):
    page = show(long_run)
    page.focus(".chart svg")
    for key in ["ArrowDown", "Home", *["ArrowRight"] * 10, "ArrowUp", "ArrowRight"]:
        page.keyboard.press(key)
    expect(page.locator(".chart svg")).to_have_attribute("aria-valuetext", "training 0 at step 501")
    page.keyboard.press("Enter")
    expect(page.locator("[name=step]")).to_have_value("501")

    page.go_back()
    point = pixels(page, 1)[4]
    page.touchscreen.tap(*point)
    expect(page.locator(".readout")).to_contain_text("held out 0.2 at step 200")
    page.touchscreen.tap(*point)
    expect(page).to_have_url(re.compile(r"#held-out\?step=200$"))


def test_the_keyboard_goes_from_the_list_through_a_group_to_its_panel(show, mixed):
    page = show(mixed, "episodes")
    page.focus("[name=outcome]")
    page.keyboard.press("ArrowDown")
    expect(page.locator("tbody tr")).to_have_count(3)
    expect(page.locator("[name=outcome]")).to_be_focused()
    page.focus("tbody a")
    page.keyboard.press("Enter")
    page.focus(".turn[aria-current]")
    for key, heading in [("ArrowDown", "Episode 1, turn 2"), ("ArrowRight", "Episode 2, turn 1")]:
        page.keyboard.press(key)
        expect(page.locator(".panel h2")).to_contain_text(heading)
        expect(page.locator(".turn[aria-current]")).to_be_focused()
    expect(page.locator(".turn[tabindex='0']")).to_have_count(1)
    page.go_back()
    expect(page.locator("tbody a").first).to_be_focused()


def test_back_finds_a_long_list_where_it_was_left(show, tmp_path):
    add_step(run := new_run(tmp_path), 1, *(group(episode(turn(f"said {n}")), id=n) for n in range(120)))
    page = show(run, "episodes")
    page.click("button:has-text('More')")
    expect(page.locator("tbody tr")).to_have_count(100)
    scroll(page, ".sheet", 1900)
    page.click("td:text-is('said 80')")
    expect(page.locator(".turn")).to_contain_text("said 80")
    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(100)
    assert page.eval_on_selector(".sheet", "sheet => sheet.scrollTop") == 1900


def test_an_export_says_which_steps_it_holds_and_which_file_it_could_not_read(show, tmp_path):
    run = mixed_run(tmp_path / "run")
    add_step(run, 4, group(episode(turn("fine"))))
    run.episode_file(2, 0).write_bytes(b"PAR1")
    page = show(run, "", exported=True, options=["--step", "1-3,4", "--outcome", "no-success", "--part", "maze"])
    expect(page.locator("#notice")).to_contain_text("could not be read: step-000002-rank-000.parquet.")
    page.click("nav a:has-text('Faults')")
    expect(page.locator(".foot")).to_contain_text("only 2 groups, of steps 1 and 3. If the run has any, an export with")
    go(page, "episodes", step=4)
    expect(page.locator(".foot")).to_contain_text("steps 1 and 3")
    go(page, "group", step=4, group=0)
    expect(page.locator(".error")).to_contain_text("steps 1 and 3")


@both
def test_steps_that_run_backwards_are_an_error(show, mixed, exported):
    page = show(mixed, "episodes", exported)
    page.fill("[name=step]", "7-3")
    page.keyboard.press("Enter")
    expect(page.locator(".error")).to_have_text("The steps 7-3 run backwards. Write 3-7.")
    go(page, "episodes", step=7)
    expect(page.locator(".foot")).to_contain_text("of steps 1\u20133" if exported else "has the steps 1 to 3")


@both
def test_a_hit_opens_its_turn_with_the_words_marked(show, tmp_path, exported):
    late = episode(turn("one"), turn("two"), turn("three", "filler\n" * 60 + "A Red (hat)"), prompt="A red (hat)?")
    add_step(run := new_run(tmp_path / "run"), 1, group(episode(turn("one"), prompt="A red (hat)?"), late))
    page = show(run, "episodes?text=red+(HAT)", exported)
    expect(page.locator(".where")).to_have_text(["prompt", "turn 3"])
    page.click(".where >> nth=0")
    expect(page.locator(".prompt .text mark")).to_be_in_viewport()
    page.go_back()
    page.select_option("[name=within]", label="outside the prompt")
    expect(page.locator(".where")).to_have_text(["turn 3"])
    page.click(".where")
    expect(page.locator(".panel h2")).to_contain_text("Episode 2, turn 3")
    expect(page.locator(".panel mark")).to_have_text("Red (hat)")
    expect(page.locator(".panel mark")).to_be_in_viewport()


def test_rounding_has_no_colour_and_moves_no_token(show, tmp_path):
    def credits(advantage, without):
        details = {"next_action": {"with": [-1.0] * 8, "without": without}}
        return [
            {"advantage": advantage, "parts": {"gain": advantage}, "details": details},
            {"advantage": 0, "parts": {}},
        ]

    played = episode(turn("ask", "no"), turn("guess", action=list(range(40, 48))))
    given = [credits(1e-7, [-1.01] * 6 + [-3.0, -0.5]), credits(-1e-7, [-1.0] * 8), credits(0, [-2.0] * 8)]
    add_step(run := new_run(tmp_path), 1, group(played, played, played, credits=given))
    page = show(run, "group?step=1&group=0")
    assert [row[3] for row in cells(page, ".next-action tr")[1:]] == ["+2.00", "\u22120.50"]
    assert page.eval_on_selector(".balance i", "bar => bar.offsetWidth") == 0
    levels = "all => all.flatMap(one => getComputedStyle(one).backgroundColor.match(/[\\d.]+/g).map(Number))"
    assert min(page.eval_on_selector_all(".turn .action, .map i, .advantage", levels)) > 0.95
    page.click(".map button >> nth=1")
    expect(page.locator(".moved")).to_contain_text("No token moved")
    expect(page.locator(".next-action")).to_have_count(0)
    page.click(".map button >> nth=2")
    expect(page.locator(".moved")).to_contain_text("The 5 that moved most, of the 8")
    page.click("summary:has-text('All 8 tokens')")
    expect(page.locator(".folded .next-action .token")).to_have_count(8)
