"""Defines the WebArena environment: one browser action a turn, until the policy answers or the task is solved."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from counterturn.envs.benchmarks.webarena import package
from counterturn.envs.benchmarks.webarena.actions import ANSWER, FORMS, RULES, Action, read_action
from counterturn.envs.benchmarks.webarena.browser import Browser, View
from counterturn.envs.benchmarks.webarena.sites import NAMES, Sites, as_chromium_writes
from counterturn.envs.benchmarks.webarena.tasks import CHECKS, read_tasks
from counterturn.envs.core.errors import require, suggest
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.speech import says_nothing, storable
from counterturn.envs.data.splits import split_by_content
from counterturn.envs.toolkit.candidates import share_stated, words
from counterturn.envs.toolkit.commands import as_reply

ELSEWHERE = "That address is not on one of the sites."
LONGEST_LINE = 500
"""Characters of an address, of the tabs' titles and of an error."""


def lists_candidates(answer: str, config: dict[str, Any]) -> bool:
    """Says whether an answer hedges among candidates, which the `must_include` evaluator would not notice."""
    references = config["eval"].get("reference_answers") or {}
    if "string_match" not in config["eval"]["eval_types"] or not (gold := references.get("must_include")):
        return False
    known = " ".join([config["intent"], *references.get("fuzzy_match", ())])
    # A name or an address of several words may be written out more fully than the reference has it.
    spare = 2 * sum(len(words(reference)) - 1 for reference in gold)
    return share_stated(answer, [_as_written(reference, answer) for reference in gold], known, spare) < 1


def _as_written(reference: str, answer: str) -> str:
    """Returns a number with the leading zeros or further decimals that the answer gives it, as in an order's id."""
    if not re.fullmatch(r"-?[\d.]+", reference):
        return reference
    match = re.search(rf"(?<![\d.])0*{re.escape(reference)}" + (r"\d*" if "." in reference else r"(?!\d)"), answer)
    return match[0] if match else reference


@dataclass(kw_only=True)
class WebArena(Environment):
    """The policy does a task in a browser, and earns 1 or 0.

    Only tasks whose sites all have a URL in the recipe are played. The seed is not used.
    """

    reports_evidence: ClassVar[bool] = True

    shopping: str = ""
    """Gives the shop's URL."""
    shopping_admin: str = ""
    """Gives the URL of the shop's administration."""
    reddit: str = ""
    """Gives the forum's URL."""
    gitlab: str = ""
    """Gives GitLab's URL."""
    wikipedia: str = ""
    """Gives Wikipedia's URL."""
    map: str = ""
    """Gives the map's URL."""
    assets: tuple[str, ...] = ()
    """Lists other servers from which the pages load parts, such as the map's tiles."""
    data: Path | None = None
    """Names a file like `test.raw.json`, whose scripts run in the pages. The default is the benchmark's 812 tasks."""
    checks: tuple[str, ...] = ("string_match", "url_match")
    """Keeps the tasks that are scored by these checks alone.

    `program_html` reads the sites' state, which episodes share.
    """
    allow_lists: bool = False
    """Lets an answer that lists other candidates beside the right one win, as the benchmark's evaluator does."""
    holdout: float = 0.2
    """Sets the share of templates whose tasks form the test split.

    The benchmark has no splits, and 1 evaluates on all of it.
    """
    max_steps: int = 30
    """Limits the turns. At the limit the episode is `truncated`."""
    max_characters: int = 8000
    """A page's accessibility tree is cut at this many characters. The policy is told how many more there are."""
    whole_page: bool = False
    """If true, the policy also sees what lies outside the browser's window."""
    slow_mo: int = 1000
    """The browser waits this many milliseconds after each operation."""
    chromium: str = "chromium"
    """Gives the browser's name on PATH, or its path."""

    def __post_init__(self) -> None:
        require(min(self.max_steps, self.max_characters) >= 1, "env.max_steps and env.max_characters must be above 0.")
        require(self.slow_mo >= 0, "env.slow_mo must not be negative.")
        require(0 <= self.holdout <= 1, "env.holdout must be between 0 and 1.")
        for check in self.checks:
            require(check in CHECKS, f"Unknown env.checks {check!r}. {suggest(check, CHECKS)}")
        urls = {name: as_chromium_writes(url) for name in NAMES if (url := getattr(self, name))}
        self._sites = Sites(urls, tuple(self.assets))
        require(
            urls, f"Give the address of at least one site of your own: {', '.join(f'env.{site}' for site in NAMES)}."
        )
        folder = package.source()
        tasks = read_tasks(self.data or folder)
        self._tasks = [task for task in tasks if task.sites <= urls.keys() and task.checks <= set(self.checks)]
        require(self._tasks, f"None of the {len(tasks)} tasks needs only {', '.join(urls)} and fits env.checks.")
        if any(task.tokenized for task in self._tasks):
            package.require_tokenizer()
        self._chromium = shutil.which(self.chromium) or ""
        require(self._chromium, f"Cannot find env.chromium={self.chromium}. Install Chromium, or give its path.")
        self._browser: Browser | None = None

    def task_count(self) -> int:
        return len(self._tasks)

    def tasks(self, split: Split) -> Sequence[int]:
        return split_by_content((task.template for task in self._tasks), split, self.holdout)

    def helper_roles(self) -> Sequence[str]:
        return ("judge",) if any(task.judged for task in self._tasks) else ()

    def reset(self, task: int, seed: int) -> Start:
        self._browser = self._browser or Browser(
            self._sites, self._chromium, slow_mo=self.slow_mo, whole_page=self.whole_page
        )
        config = self._config = self._tasks[task].config(self._sites)
        self._steps = 0
        self._view = self._browser.open(config, lambda: self.helper_llm("judge"))
        sites = ", ".join(f"{name} at {url}" for name, url in self._sites.urls.items())
        request = f"Task: {config['intent']}\nSites: {sites}\n\n{self._page(self._view)}"
        return Start([{"role": "system", "content": RULES}, {"role": "user", "content": request}])

    def step(self, action: Message) -> Step:
        assert self._browser is not None
        self._steps += 1
        info: dict[str, Any] = {"budget_used": self._steps / self.max_steps}
        try:
            read = read_action(action)
        except ValueError as error:
            return self._show_page(self._view._replace(error=str(error)), info | {"kind": "invalid"})
        info["kind"] = FORMS[read.name].kind
        if read.name == "goto" and not self._sites.holds(read.arguments[0]):
            info |= {"evidence": [], "costs": {"unsafe_tool": 1.0}}
            return self._show_page(self._view._replace(error=ELSEWHERE), info)
        outcome = self._browser.act(read)
        info |= self._final(read) if info["kind"] == "final" else self._moved(read, outcome.view)
        self._view = outcome.view
        if not outcome.done:
            return self._show_page(self._view, info)
        metrics = {"valid": float(not self._view.error), "left_the_sites": float(outcome.left_the_sites)}
        listed = read.name == ANSWER and not self.allow_lists and lists_candidates(read.arguments[0], self._config)
        reward = 0.0 if listed else outcome.score
        metrics["benchmark_score"] = outcome.score
        return Step(reward=reward, done=True, success=reward == 1, info=info, metrics=metrics)

    def cut_short(self) -> Step:
        return Step(metrics={"benchmark_score": 0.0})

    def close(self) -> None:
        browser, self._browser = self._browser, None
        if browser:
            browser.close()

    def _show_page(self, view: View, info: dict[str, Any]) -> Step:
        """Returns a step that shows the page, and truncates the episode at `max_steps`.

        The page is shown again after an error, since a window of history may have dropped it.
        """
        over = self._steps >= self.max_steps
        info["costs"] = {"unsafe_tool": 0.0, "over_budget": float(over)} | info.get("costs", {})
        observation = [{"role": "user", "content": self._page(view)}]
        metrics = {"valid": float(not view.error)} | ({"benchmark_score": 0.0} if over else {})
        return Step(observation, info=info, metrics=metrics, truncated=over)

    def _moved(self, action: Action, view: View) -> dict[str, Any]:
        """Returns the `info` of a browser action: the page that it reached, as evidence, and a paraphrase."""
        seen = not view.error and self._sites.holds(view.url)
        command = f"{action.name}({', '.join(map(repr, action.arguments))})"
        return {"evidence": [self._sites.portable(view.url)] * seen, "paraphrase": f"Next step.\n{as_reply(command)}"}

    def _final(self, action: Action) -> dict[str, Any]:
        """Returns the `info` of a final action. An answer is taken to cite the page on which it is given."""
        if action.name != ANSWER or says_nothing(action.arguments[0]):
            return {"answered": action.name != ANSWER}
        cited = {self._sites.portable(self._view.url): self._view.tree[: self.max_characters]}
        return {"answered": True, "claim": action.arguments[0], "cited": cited}

    def _page(self, view: View) -> str:
        tabs = ", ".join(f"{number} {title!r}" for number, title in enumerate(view.tabs))
        lines = [f"Error: {view.error}"] * bool(view.error) + [f"URL: {view.url}", f"Tabs: {tabs}"]
        cut = len(view.tree) - self.max_characters
        tree = f"{view.tree[: self.max_characters]}\n[{cut} more characters]" if cut > 0 else view.tree
        return storable("\n".join([*(line[:LONGEST_LINE] for line in lines), tree]))
