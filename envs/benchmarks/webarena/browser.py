"""Drives BrowserGym's browser. Actions are called as functions, and never pass through its `exec`."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from counterturn.envs.benchmarks.webarena import package
from counterturn.envs.benchmarks.webarena.actions import ANSWER, INFEASIBLE, Action
from counterturn.envs.benchmarks.webarena.scoring import Scoring, scored_with
from counterturn.envs.benchmarks.webarena.sites import Sites, origin
from counterturn.envs.core.errors import RunError
from counterturn.envs.core.llm import HelperLLM
from counterturn.envs.toolkit.chromium import OWN_WINDOW

SITE_IS_DOWN = re.compile(r"ERR_(CONNECTION_|EMPTY_RESPONSE|ADDRESS_|NAME_|TIMED_OUT|INTERNET_|SSL_|CERT_)")
TIMEOUT = 10_000
"""A page has this many milliseconds to load, as in BrowserGym's WebArena."""
IGNORED_ROLES = ["LineBreak", "InlineTextBox"]
"""These roles are left out of the tree.

A Chromium newer than BrowserGym's repeats each text as an InlineTextBox, whether it is in the window or not.
"""


class View(NamedTuple):
    """Describes the browser after an action: the URL, the tabs' titles, the accessibility tree and any error."""

    url: str
    tabs: list[str]
    tree: str
    error: str = ""


class ActionResult(NamedTuple):
    """Holds the view after an action, and the evaluators' verdict on the episode so far."""

    view: View
    score: float
    done: bool
    left_the_sites: bool


class Browser:
    """Owns one environment instance's Playwright and BrowserGym, whose Chromium can reach only the given sites."""

    def __init__(self, sites: Sites, chromium: str, *, slow_mo: int, whole_page: bool) -> None:
        self._upstream = package.load(sites)
        self._sites = sites
        self._chromium = chromium
        self._slow_mo = slow_mo
        self._whole_page = whole_page
        self._playwright = self._upstream.sync_playwright().start()
        self._gym = self._upstream.BrowserEnv(self._task, pw_context_kwargs={"accept_downloads": False})
        self._failures: dict[str, str] = {}
        """Maps the URL of each page that did not load to Chromium's error."""

    def open(self, config: dict[str, Any], judge: Callable[[], HelperLLM]) -> View:
        """Starts a task in a new Chromium, and returns the first view.

        A task that is already over raises `RunError`.
        """
        self._end()
        self._config = config
        self._judge = judge
        self._failures = {}
        launcher = SimpleNamespace(launch=self._launch)
        package.driver.set(SimpleNamespace(selectors=self._playwright.selectors, chromium=launcher))
        observation, _ = self._gym.reset(seed=0)
        self._gym.context.on("requestfailed", self._note_failure)
        with scored_with(Scoring(judge, None)):
            score, done, *_ = self._gym._task_validate()
        if done:
            cause = "is done before its first action. Reset its site" if score else "starts on none of the named sites"
            raise RunError(f"Task {config['task_id']} {cause}.")
        return self._view(observation)

    def act(self, action: Action) -> ActionResult:
        """Plays an action. A dead browser or a site that is down raises `RunError`, whatever error it first caused."""
        try:
            outcome = self._act(action)
        except Exception as error:
            if not self._is_alive():
                raise RunError("The browser died.") from error
            self._raise_for_an_outage()
            raise
        self._raise_for_an_outage()
        return outcome

    def _is_alive(self) -> bool:
        with suppress(Exception):
            self._gym.context.cookies()
            return True
        return False

    def _act(self, action: Action) -> ActionResult:
        gym = self._gym
        info, send, report = gym.pre_step()
        function = getattr(self._upstream.functions, action.name)
        # The functions find the page among their globals, which would be shared by all threads.
        names = {"page": gym.page, "send_message_to_user": send, "report_infeasible_instructions": report}
        rebound = FunctionType(function.__code__, function.__globals__ | names | {"demo_mode": "off"})
        rebound.__defaults__ = function.__defaults__
        gym.last_action_error = ""
        try:
            rebound(*action.arguments)
        except Exception as error:  # As in BrowserGym, the policy is shown it. A dead browser raises again below.
            gym.last_action_error = str(error).partition("\n")[0] or type(error).__name__
        answer = action.arguments[0] if action.name == ANSWER else "N/A" if action.name == INFEASIBLE else None
        with scored_with(Scoring(self._judge, answer)):
            observation, score, done, _, info = gym.post_step(info)
        return ActionResult(self._view(observation), float(score), done, "error" in info["task_info"])

    def close(self) -> None:
        """Closes the browser and stops Playwright."""
        with suppress(Exception):  # A dead browser cannot be closed, and stopping Playwright ends a live one.
            self._end()
        self._playwright.stop()

    def _end(self) -> None:
        if self._gym.task and self._gym.task.config_file:
            Path(self._gym.task.config_file).unlink()
        self._gym.close()

    def _launch(self, args: list[str], **options: Any) -> Any:
        flags = [f"{flag},{OWN_WINDOW}" if flag.startswith("--disable-features=") else flag for flag in args]
        flags += self._sites.chromium_flags()
        return self._playwright.chromium.launch(executable_path=self._chromium, args=flags, **options)

    def _task(self, seed: int) -> Any:
        """Builds BrowserGym's task without its constructor, which takes tasks only from the upstream file."""
        upstream = self._upstream
        task = object.__new__(upstream.GenericWebArenaTask)
        upstream.AbstractBrowserTask.__init__(task, seed)
        vars(task).update(
            slow_mo=self._slow_mo,
            timeout=TIMEOUT,
            webarena_instance=upstream.WebArenaInstance(),
            task_configs=[self._config],
            config_file=None,
            with_na_hint=False,
            with_homepage_hint=False,
        )
        return task

    def _note_failure(self, request: Any) -> None:
        ours = request.is_navigation_request() and self._sites.holds(request.url)
        if ours and SITE_IS_DOWN.search(request.failure or ""):
            self._failures[request.url] = request.failure

    def _raise_for_an_outage(self) -> None:
        """Raises `RunError` if a page failed to load because its site is down, or was down for a moment.

        A page that never loads on a working site is left to the policy. Otherwise going there would be a way out of a
        loss.
        """
        failures, self._failures = self._failures, {}
        for url, error in failures.items():
            if not self._answers(origin(url)) or self._answers(url):
                raise RunError(f"A site is down: {error} at {self._sites.portable(url)!r:.100}.")

    def _answers(self, url: str) -> bool:
        with suppress(Exception):
            self._gym.context.request.head(url, max_redirects=0, timeout=TIMEOUT).dispose()
            return True
        return False

    def _view(self, observation: dict[str, Any]) -> View:
        tree = self._upstream.flatten_axtree_to_str(
            observation["axtree_object"],
            observation["extra_element_properties"],
            filter_visible_only=not self._whole_page,
            ignored_roles=IGNORED_ROLES,
        )
        return View(observation["url"], list(observation["open_pages_titles"]), tree, observation["last_action_error"])
