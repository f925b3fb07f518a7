"""Tests WebArena with the real BrowserGym, evaluators and Chromium, on a small local shop."""

import contextlib
import re

import psutil
import pytest

from counterturn.envs.core.errors import HelperError, InputError, RunError
from counterturn.envs.core.llm import READINGS, LLMChannel
from counterturn.envs.core.protocol import LLM_CHANNEL
from counterturn.envs.hosting.remote import Remote

from support.tau2_scripts import gateway
from support.webarena import interpreter, loopback_only, shop, task, write_tasks

PRICE, NOTE, POST, JUDGED, ASTRAY = range(5)
SAVED = {"url": "last", "locator": "document.querySelector('#note').outerText"}
TASKS = [
    task(PRICE, reference_answers={"must_include": ["42"]}, reference_url="__SHOPPING__/kettle"),
    task(NOTE, program_html=[SAVED | {"required_contents": {"exact_match": "descale it"}}]),
    task(
        POST,
        program_html=[
            {
                "url": "func:reddit_get_post_url('__last_url__')",
                "locator": "",
                "required_contents": {"exact_match": "x"},
            }
        ],
    ),
    task(JUDGED, reference_answers={"fuzzy_match": ["42 crowns"]}),
    task(ASTRAY, "chrome://version", reference_answers={"exact_match": "42"}),
]


class Game:
    """Plays an episode of WebArena, and remembers the last page that it showed."""

    def __init__(self, environment, site, other):
        self.environment, self.site, self.other = environment, site, other
        self.replies, self.asked = [], []

    def judge(self, role, request):
        self.asked.append((role, request))
        return self.replies.pop(0)

    def reset(self, number):
        self.page = self.environment.reset(number, 0).messages[-1]["content"]

    def act(self, command):
        """`<link 'Kettle'>` stands for that element's id, and SHOP for the site."""
        text = re.sub(r'"<(\w+ \'\w+\')>"', lambda match: re.search(rf"\[(\d+)\] {match[1]}", self.page)[1], command)
        action = {"role": "assistant", "content": f"Action: {text.replace('SHOP', self.site.url)}"}
        for _ in range(5):  # BrowserGym gives a click half a second, which a busy machine may not keep.
            step = self.environment.step(action)
            self.page = step.observation[0]["content"] if step.observation else ""
            if "Timeout 500ms" not in self.page:
                break
        return step


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    data, python = write_tasks(tmp_path_factory.mktemp("webarena") / "tasks.json", TASKS), interpreter()
    with loopback_only(), shop() as other, shop(other.url) as site:
        options = {"shopping": site.url, "data": data, "slow_mo": 0}
        options["checks"] = ["string_match", "url_match", "program_html"]
        game = Game(Remote(python, "webarena", options), site, other)
        with gateway(game.judge) as url, contextlib.closing(game.environment):
            setattr(game.environment, LLM_CHANNEL, LLMChannel(url, ["judge"]))
            yield game


def test_it_logs_in_browses_and_is_scored_by_answer_and_address(game):
    game.reset(PRICE)
    assert "See to the kettle." in game.page and "Hello emma.lopez@gmail.com" in game.page
    assert "Small print" not in game.page and "InlineTextBox" not in game.page
    game.act("scroll(0, 5000)")
    assert "Small print" in game.page and "Hello" not in game.page
    step = game.act('goto("SHOP/kettle")')
    assert "Price: 42 crowns" in game.page and not step.done
    assert (step.info["kind"], step.info["evidence"]) == ("read", ["shopping:/kettle"])
    step = game.act('send_msg_to_user("It is 42.")')
    assert (step.reward, step.done, step.success, step.observation) == (1, True, True, [])
    assert (step.info["kind"], step.info["answered"], step.info["claim"]) == ("final", True, "It is 42.")
    assert "42 crowns" in step.info["cited"]["shopping:/kettle"] and step.info["budget_used"] == 3 / 30


def test_a_task_that_an_earlier_episode_did_is_not_paid_again(game):
    game.reset(NOTE)
    assert not game.act("""fill("<textbox 'Note'>", "descale it")""").done
    step = game.act('keyboard_press("Enter")')
    assert (step.reward, step.done, game.site.note) == (1, True, "descale it")
    with pytest.raises(RunError, match="done before its first action"):
        game.reset(NOTE)


def test_a_task_that_starts_off_the_sites_is_no_loss(game):
    with pytest.raises(RunError, match="starts on none of the named sites"):
        game.reset(ASTRAY)


def test_the_policys_text_is_never_code_and_its_browser_stays_on_the_sites(game, tmp_path):
    game.reset(POST)
    mark = tmp_path / "mark"
    assert game.act(f"click(open('{mark}', 'w').name)").info["kind"] == "invalid"
    # The evaluator pastes this address between quotes.
    game.act(f"""goto("SHOP/x'+open('{mark}','w').name+'")""")
    assert game.site.paths.count(f"/x'+open('{mark}','w').name+'") == 2 and not mark.exists()
    (tmp_path / "notes.txt").write_text("private")
    for url in (game.other.url, (tmp_path / "notes.txt").as_uri()):
        step = game.act(f'goto("{url}")')
        assert "not on one of the sites" in game.page and step.info["costs"]["unsafe_tool"] == 1
    step = game.act("""click("<link 'Partner'>")""")
    assert (step.reward, step.done, step.metrics["left_the_sites"]) == (0, True, 1)
    assert "/away" in game.site.paths and game.other.paths == []


def test_faults_16_and_17_the_judge_is_asked_about_answers_alone_and_its_errors_are_no_loss(game, monkeypatch):
    game.reset(JUDGED)
    assert not game.act("new_tab()").done and "Tabs: 0 'Shop', 1 ''" in game.page
    step = game.act('send_msg_to_user(":")')
    assert (step.reward, step.done, step.info["answered"], game.asked) == (0, True, False, [])
    game.replies = ["That is not correct.", "<think>incorrect?</think>Correct.", *["Hm."] * READINGS]
    assert game.act(f'send_msg_to_user("<img src={game.other.url}/answer> 7")').reward == 0
    assert game.act('send_msg_to_user("forty-two")').reward == 1
    role, request = game.asked[-1]
    assert role == "judge" and all(text in request["messages"][-1]["content"] for text in ("forty-two", "42 crowns"))
    with pytest.raises(HelperError, match="could not be read"):
        game.act('send_msg_to_user("forty-two")')
    assert game.other.paths == []
    step = game.act('goto("SHOP/broken")')
    assert (step.reward, step.done) == (0, True)
    monkeypatch.setattr(game.site, "down", True)
    with pytest.raises(RunError, match=r"A site is down: .*shopping:/kettle"):
        game.act('goto("SHOP/kettle")')


def test_the_packages_own_tasks_are_the_default_and_nltks_data_is_asked_for_and_not_fetched(
    game, monkeypatch, tmp_path
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NLTK_DATA", raising=False)
    options = {"gitlab": game.site.url}
    with contextlib.closing(Remote(interpreter(), "webarena", options | {"checks": ["url_match"]})) as environment:
        assert (environment.task_count(), environment.replay_safe) == (16, False)
    with (
        contextlib.closing(Remote(interpreter(), "webarena", options)) as environment,
        pytest.raises(InputError, match=r"nltk\.downloader punkt_tab"),
    ):
        environment.task_count()
    assert list(tmp_path.iterdir()) == []


def test_a_dead_browser_is_a_fault_and_no_loss(game):
    game.reset(PRICE)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "--remote-debugging-pipe" in process.cmdline():
                process.kill()
    with pytest.raises(RunError, match="The browser died"):
        game.act("scroll(0, 600)")
