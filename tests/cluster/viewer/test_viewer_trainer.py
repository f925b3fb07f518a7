"""The viewer's page in Chromium, on what real trainers write. One of them is waiting in its second step."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.data.store import read_episodes

from support.browsing import both, cells, figure, figures, go, scroll
from support.commands import SMALL, forked, started, until
from support.warm import warm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """The user's file is gone before any page is opened, so the viewer cannot be importing it."""
    folder = tmp_path_factory.mktemp("trainer")
    code = shutil.copy(Path(__file__).with_name("troubled.py"), folder)
    (gate := folder / "gate").touch()
    keys = [f"env.name={code}:Troubled", f"credit.method=fork,infopo,{code}:Patience", "credit.fork.replays=2"]
    keys += ["rollout.groups=1", "rollout.group_size=10", "eval.every=0", "--debug", "--out", folder / "run"]
    environment = os.environ | {"GATE": str(gate)}
    with started(folder / "log", "train", "demo", *SMALL, *keys, command=warm(), env=environment) as process:
        process.run, process.gate = RunFolder(folder / "run"), gate
        until(process.run.lines, process)
        Path(code).unlink()
        yield process


@pytest.fixture(scope="module")
def stored(trainer):
    ((group, credits),) = read_episodes(trainer.run.episode_file(1, 0))
    return group, credits


def course(page):
    """The two figures of "This turn took it from A to B."."""
    return list(map(figure, page.text_content(".course")[:-1].split()[-3::2]))


@both
def test_real_faults_show_their_last_line_and_lost_games_have_a_tab(show, trainer, stored, exported):
    page = show(trainer.run, "", exported)
    for tab, last in [
        ("Faults", "ConnectionError: the oracle is down"),
        ("Forfeited", "ValueError: the table fell over"),
    ]:
        page.click(f"nav a:has-text('{tab}')")
        expect(page.locator("td.cause").last).to_have_text(last)
        page.locator("td.cause").last.click()
        expect(page.locator(".panel .cause").first).to_have_text(last)
        page.locator(".traceback summary").first.click()
        expect(page.locator(".traceback .text").first).to_contain_text("troubled.py")

    page.click("nav a:has-text('Faults')")
    page.click(".about-list:has-text('fault of the infrastructure') a")
    expect(page.locator("nav [aria-current]")).to_have_text("Lost")
    lost = [
        number for number, played in enumerate(stored[0].episodes, 1) if played.end != "failed" and not played.success
    ]
    assert len(lost) > 1
    assert [int(row[3]) for row in cells(page, "tbody tr") if row[0] == "1"] == lost


def test_the_panel_adds_up_each_advantage_in_the_methods_own_words(show, trainer, stored):
    _, credits = stored
    page = show(trainer.run, "group?step=1&group=0")
    index = max(range(len(credits)), key=lambda episode: len(credits[episode]))
    for at, credit in enumerate(credits[index]):
        go(page, "group", step=1, group=0, episode=index, turn=at)
        terms = figures(page, ".sum")
        assert terms.pop("= advantage") == pytest.approx(credit["advantage"], abs=0.006)
        assert sum(terms.values()) == pytest.approx(credit["advantage"], abs=0.006 * len(terms))
        assert terms["patience"] == pytest.approx(0.1 * at)
        assert {name.partition(".")[0] for name in terms} == {"fork", "infopo", "patience"}
        expect(page.locator(".sum .sentence")).to_have_count(len(terms))
    expect(page.locator(".sum tbody", has_text="patience")).to_contain_text("Pays a little for each turn")
    expect(page.locator(".parts tbody", has_text="waited")).to_contain_text("How many turns came before.")
    expect(page.locator(".absent")).to_have_text(re.compile("No gain: No action followed"))
    go(page, "group", step=1, group=0, episode=index, turn=0)
    expect(page.locator(".absent")).to_have_text("No waited: Nothing came before the first turn.")
    assert course(page) == pytest.approx([turn["parts"]["value"] for turn in credits[index][:2]], rel=0.05)


def test_turns_have_the_colours_of_their_advantages_and_show_the_tokens_behind_a_gain(show, trainer, stored):
    group, credits = stored
    page = show(trainer.run, "group?step=1&group=0")
    advantages = [turn["advantage"] for turns in credits for turn in turns]
    credited = ".episode:not(:has(.badge:text-is('failed'))) .turn"
    expect(page.locator(credited)).to_have_count(len(advantages))
    shown = page.locator(f"{credited} .head b").all_text_contents()
    assert list(map(figure, shown)) == pytest.approx(advantages, abs=0.006)
    colours = page.eval_on_selector_all(
        f"{credited} .action", "all => all.map(one => getComputedStyle(one).background)"
    )
    blueness = [float(blue) - float(red) for red, _, blue, *_ in (re.findall(r"[\d.]+", colour) for colour in colours)]
    assert min(blueness) < 0 < max(blueness)
    assert [blue for _, blue in sorted(zip(advantages, blueness, strict=True))] == sorted(blueness)

    _, index = max((turns[0]["parts"].get("gain", 0), index) for index, turns in enumerate(credits) if turns)
    page.click(f".episode >> nth={index} >> .turn")
    following, credit = group.episodes[index].turns[1], credits[index][0]
    tokens = page.locator(".tokens .token").all_text_contents()
    assert len(tokens) == len(following.action)
    assert "".join(tokens[:-1]).replace("↵", "\n") == following.message["content"]
    logprobs = credit["details"]["next_action"]
    gain, token = max(zip(map(float.__sub__, logprobs["with"], logprobs["without"]), tokens, strict=True))
    assert gain > 1
    assert [token, f"+{gain:.2f}"] in [[row[0], row[3]] for row in cells(page, ".next-action tr")]
    assert figures(page, ".parts:not(.sum)")["gain"] == pytest.approx(credit["parts"]["gain"], abs=0.006)


def test_an_address_holds_the_colour_and_the_branch(show, trainer, stored):
    group, credits = stored
    index, forks = next(
        (index, forks)
        for index, played in enumerate(group.episodes)
        if len(forks := [branch for branch in played.branches if branch.origin["turn"] == 1]) > 1
    )
    page = show(trainer.run, f"group?step=1&group=0&episode={index}&turn=1")
    page.click(".pill >> nth=1")
    page.select_option("[name=colour]", label="value")
    sent = page.evaluate("location.href")
    page.goto("about:blank")
    page.goto(sent)
    expect(page.locator(".pill >> nth=1")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".beside tr >> nth=1 >> td >> nth=1 >> .action")).to_have_text(
        forks[1].turns[0].message["content"]
    )
    value = figure(page.text_content(".turn[aria-current] .head b"))
    assert value == pytest.approx(credits[index][1]["parts"]["value"], abs=0.006)


@pytest.mark.parametrize("width", [640, 375])
def test_a_narrow_window_has_readable_columns_and_nothing_beyond_its_edge(show, trainer, stored, width):
    page = show(trainer.run)
    page.set_viewport_size({"width": width, "height": 700})
    index = next(index for index, played in enumerate(stored[0].episodes) if len(played.turns) > 1 and played.branches)
    beyond = "all => all.filter(one => one.getBoundingClientRect().right > innerWidth).map(one => one.outerHTML)"
    for view, query, drawn in [
        ("curves", {}, ".chart"),
        ("episodes", {}, "td"),
        ("group", {"episode": index}, ".beside"),
    ]:
        go(page, view, **query, **({"step": 1, "group": 0} if query else {}))
        page.wait_for_selector(drawn)
        assert page.eval_on_selector_all("header *, .bar *, .chart, .episodes td, .panel > *", beyond) == []
    widths = page.eval_on_selector_all(".episode, .beside td", "all => all.map(one => one.offsetWidth)")
    assert min(widths) >= 150
    page.locator(".turn[aria-current]").tap()
    expect(page.locator(".panel h2")).to_be_in_viewport()


def test_a_live_runs_next_step_leaves_the_reader_in_place(show, trainer):
    page = show(trainer.run, "curves?open=Learning,Credit,Time")
    expect(page.locator("header .badge")).to_have_text("live")
    chart = page.locator(".chart:has-text('credit_gate')")
    chart.locator("svg").focus()
    page.keyboard.press("Home")
    scroll(page, ".sheet", 400)
    trainer.gate.unlink()
    expect(page.locator(".progress")).to_have_text("step 2 of 2")
    expect(chart.locator("svg")).to_be_focused()
    expect(chart.locator(".readout")).to_contain_text("at step 1")
    assert page.eval_on_selector(".sheet", "sheet => sheet.scrollTop") == 400
    expect(page.locator("header .badge")).to_have_count(0)


def test_forks_beliefs_and_tokens_show_the_credit_that_they_were_trained_with(show, tmp_path):
    keys = ["steps=1", "rollout.groups=1", "rollout.group_size=8", "eval.every=0", "credit.method=tree,belief,distill"]
    forked("train", "demo", *SMALL, *keys, "credit.distill.hint=answer", "--debug", "--out", tmp_path, "--json").json()
    ((group, credits),) = read_episodes((run := RunFolder(tmp_path)).episode_file(1, 0))
    index = max(range(8), key=lambda episode: len(credits[episode]))
    played, turns = group.episodes[index], credits[index]
    page = show(run, f"group?step=1&group=0&episode={index}&turn=0")

    beliefs = [turns[0]["parts"][name] for name in ("belief", "belief_after")]
    assert course(page) == pytest.approx(beliefs, rel=0.05, abs=0)
    page.click("summary:has-text('The figures of')")
    rows = cells(page, ".by-token tr")
    column = [figure(row[rows[0].index("token advantages")]) for row in rows[1:]]
    assert column == pytest.approx(turns[0]["details"]["token_advantages"], abs=0.006)
    assert "".join(row[0] for row in rows[1:-1]) == played.turns[0].message["content"]
    page.select_option("[name=colour]", label="term belief")
    assert figure(page.text_content("[aria-current] .head b")) == pytest.approx(turns[0]["terms"]["belief"], abs=0.006)

    forks = [fork for turn in turns[::-1] for fork in turn.get("details", {}).get("trained_branches", ())]
    assert len(forks) == 2
    nodes = [turn["advantage"] for turn in [*turns, *forks[0]["turns"], *forks[1]["turns"]]]
    assert list(map(figure, page.locator(".node").all_text_contents())) == pytest.approx(nodes, abs=0.006)
    page.locator(".node").last.click()
    branch = played.branches[forks[1]["branch"]]
    expect(page.locator(".panel h2")).to_contain_text(f"turn {branch.origin['turn'] + 1}")
    said = page.locator(".beside td:last-child .action .text")
    expect(said).to_have_text([turn.message["content"] for turn in branch.turns])
