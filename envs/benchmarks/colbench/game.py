"""Defines the ColBench environment, in which the policy questions a simulated user and then answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

from counterturn.envs.benchmarks.colbench import prompts
from counterturn.envs.benchmarks.colbench.backend import Tester, code_in
from counterturn.envs.benchmarks.colbench.examples import EXAMPLES
from counterturn.envs.benchmarks.colbench.frontend import find_browser, fragment_in, page_in, reference_screenshot
from counterturn.envs.benchmarks.colbench.tasks import Track, load
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.speech import says_nothing, spoken, storable
from counterturn.envs.jail.run import Jail
from counterturn.envs.jail.watch import JailLimits

MEGABYTE = 2**20
SOURCE_CHARACTERS = 8000
"""The user reads at most this many characters of a draft's source."""


@dataclass(kw_only=True)
class ColBench(Environment):
    """The policy asks a user who knows the reference, and then writes the function or the page."""

    replay_safe: ClassVar[bool] = True

    track: Track = "backend"
    """Chooses the kind of task: Python functions (`backend`) or web pages (`frontend`)."""
    data: Path | None = None
    """Names a JSON Lines file, or a folder with train.jsonl and test.jsonl.

    Without it, a few built-in tasks are used.
    """
    test_data: Path | None = None
    """Names a file to use as the test split, in place of a holdout.

    Its tasks are numbered after those of `env.data`.
    """
    holdout: float = 0.1
    """Sets the share of tasks in the test split, where the data is a single file."""
    max_turns: int = 10
    """Limits the policy's actions. The last one is taken as the answer, so a limit of 1 needs no user."""
    reply_characters: int | None = None
    """Cuts the user's reply at this many characters: by default 400, and 1,000 for pages."""
    question_characters: int = 2000
    """The user reads at most this many characters of an action, so that the policy cannot overflow its context."""

    call_seconds: float = 2.0
    """Limits the processor time of one test case."""
    jail_seconds: float = 10.0
    """Limits the time for all test cases of a function together."""
    jail_memory_mb: int = 1024
    """Limits a function's address space."""
    jail_output_mb: int = 1
    """Limits how much a function may print."""
    jail_scratch_mb: int = 64
    """Limits how much a function may write to files."""
    jails: int = 0
    """Sets how many jails run at once in a sandbox. With 0, there is one for each core."""
    run_code_unjailed: bool = False
    """If true, the policy's code runs without bubblewrap, and has access to your files and your network."""

    chromium: str = "chromium"
    """Gives the browser's name on PATH, or its path. The whole folder that holds it is visible in the jail."""
    stylesheet: Path | None = None
    """Names a CSS file that is added to every page, since pages cannot download any."""
    user_sees: Literal["screenshots", "source"] = "screenshots"
    """Chooses how the user sees pages. Screenshots need a model that takes images, behind `llm.user.url`."""
    success_similarity: float = 0.9
    """A page with this reward or more is a success."""

    def __post_init__(self) -> None:
        positive = ("max_turns", "reply_characters", "question_characters", "call_seconds", "jail_seconds")
        for key in (*positive, "jail_output_mb", "jail_scratch_mb"):
            require(getattr(self, key) is None or getattr(self, key) > 0, f"env.{key} must be above 0.")
        require(self.jail_memory_mb >= 64, "env.jail_memory_mb must be at least 64, which Python itself needs.")
        require(self.jails >= 0, "env.jails must be at least 0.")
        require(0 <= self.holdout <= 1, "env.holdout must be between 0 and 1.")
        require(0 < self.success_similarity <= 1, "env.success_similarity must be above 0 and at most 1.")
        require(self.data or not self.test_data, "env.test_data needs env.data, which holds the training tasks.")
        hidden = tuple(path for path in (self.data, self.test_data) if path)
        jail = Jail(hidden=hidden, at_once=self.jails, unjailed=self.run_code_unjailed)
        self._set = load(self.track, self.data, self.test_data, self.holdout) if self.data else EXAMPLES[self.track]
        jail.check(opt_out="env.run_code_unjailed")
        self._browser = find_browser(jail, self.chromium, self.stylesheet) if self.track == "frontend" else None
        limits = JailLimits(
            seconds=self.jail_seconds,
            memory=self.jail_memory_mb * MEGABYTE,
            output=self.jail_output_mb * MEGABYTE,
            scratch=self.jail_scratch_mb * MEGABYTE,
        )
        self._tester = Tester(jail, limits, self.call_seconds)
        self._characters = self.reply_characters or (1000 if self._browser else 400)

    def task_count(self) -> int:
        return len(self._set.tasks)

    def tasks(self, split: Split) -> Sequence[int]:
        return self._set.splits[split]

    def helper_roles(self) -> Sequence[str]:
        return ("user",) if self.max_turns > 1 else ()

    def reset(self, task: int, seed: int) -> Start:
        self._task = self._set.tasks[task]
        self._turns = 0
        self._dialogue: list[Message] = []
        self._draft: str | None = None
        rules = prompts.RULES[self.track].format(turns=self.max_turns)
        return Start([{"role": "system", "content": rules}, {"role": "user", "content": self._task.request}])

    def step(self, action: Message) -> Step:
        text = storable(spoken(action["content"]))
        self._turns += 1
        _, marker, answer = text.partition(prompts.MARKER)
        if marker or self._turns == self.max_turns:
            step = self._score(answer if marker else text)
            return replace(step, metrics=step.metrics | {"questions": self._turns - 1, "answered": bool(marker)})
        reply = prompts.NOTHING_ASKED if says_nothing(text) else self._ask(text)
        last_call = prompts.LAST_CALL if self._turns == self.max_turns - 1 else ""
        return Step([{"role": "user", "content": reply + last_call}])

    def _score(self, answer: str) -> Step:
        if self._browser:
            page = page_in(answer) or self._draft or fragment_in(answer)
            return self._browser.score(self._task, page, self.success_similarity)
        return self._tester.score(self._task, code_in(answer))

    def _ask(self, text: str) -> str:
        if self._browser and (page := page_in(text)):
            self._draft = page
            text = text.replace(page, "[a new draft]")
        self._dialogue.append({"role": "user", "content": text.strip()[: self.question_characters]})
        reply: str = self.helper_llm("user").ask(self._user_prompt(), _said)[: self._characters]
        self._dialogue.append({"role": "assistant", "content": reply})
        return reply

    def _user_prompt(self) -> list[Message]:
        """Returns the simulated user's prompt, with the reference and the dialogue so far."""
        known = self._task, self._dialogue, self._characters
        if not self._browser:
            return prompts.about_function(*known)
        if self.user_sees == "source":
            return prompts.about_page(*known, self._task.reference, self._draft and self._draft[:SOURCE_CHARACTERS])
        draft = self._browser.screenshot(self._draft)[0] if self._draft else None
        return prompts.about_page(*known, reference_screenshot(self._browser, self._task), draft)


def _said(reply: str) -> str:
    if says_nothing(reply):
        raise ValueError("it has no words")
    return reply
