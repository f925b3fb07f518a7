"""Defines the research environment: one search or fetch a turn, until the policy answers or the budget is spent."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from counterturn.envs.benchmarks.research.actions import read_action
from counterturn.envs.benchmarks.research.grading import judged, matches, normalise
from counterturn.envs.benchmarks.research.options import FetchOptions
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.seeds import is_held_out
from counterturn.envs.core.speech import says_nothing
from counterturn.envs.data.splits import split_by_content

RULES = (
    "Find the answer to the question. You may think first. End each reply with one of these lines:\n"
    "search[WORDS] lists pages.\nfetch[URL] shows a page.\nAnswer: YOUR ANSWER, in a few words, ends the task.\n"
    "You may search or fetch {budget} times in all."
)
NO_ACTION = "Write search[WORDS], fetch[URL] or Answer: YOUR ANSWER."
DEMAND = "You have no searches or fetches left. Reply now with Answer: YOUR ANSWER."
KINDS = {"search": "search", "fetch": "read", "": "invalid"}
PACKAGES = ("bm25s", "lxml", "PIL", "playwright", "w3lib")
HOLDOUT = 0.1


@dataclass(kw_only=True)
class Research(Environment, FetchOptions):
    """The policy searches and reads pages, and earns 1 for a right answer or else 0. The seed is not used."""

    replay_safe: ClassVar[bool] = True
    reports_evidence: ClassVar[bool] = True

    data: Path | None = None
    """Names the file or folder of questions. Without it, a small site and its questions are generated."""
    corpus: Path | None = None
    """Names a folder of HTML, which is then all that can be searched and fetched."""
    search: Literal["searxng", "serper"] | None = None
    """Chooses the kind of search service. With one, the policy searches and fetches the live web."""
    search_url: str = ""
    """Gives the search service's URL."""
    search_key: str = ""
    """Names the environment variable that holds the search service's key."""
    allow_networks: tuple[str, ...] = ()
    """Lists the private address ranges that may be fetched from, such as 10.2.0.0/16."""
    budget: int = 10
    """Limits the turns before an answer is demanded. A turn that cannot be parsed counts too."""
    results: int = 5
    """Sets how many pages a search lists."""
    grader: Literal["match", "judge"] = "match"
    """With `judge`, an answer that does not match goes to `llm.judge`."""
    holdout: float | None = None
    """Sets the share of questions in the test split.

    By default it is a tenth, or all of a set that has a canary string.
    """

    def __post_init__(self) -> None:
        require(
            all(map(importlib.util.find_spec, PACKAGES)),
            "env.name=research needs more packages. Install them: pip install 'counterturn[research]'",
        )
        # Imported late, so that a recipe can be read without the extra.
        from counterturn.envs.benchmarks.research.library import open_library
        from counterturn.envs.benchmarks.research.tools import local_tools, web_tools

        require(self.budget >= 1 and self.results >= 1, "env.budget and env.results must be at least 1.")
        require(0 <= (self.holdout or 0) <= 1, "env.holdout must be between 0 and 1.")
        self.check_fetching()
        self._check_back_end()
        self._set, corpus = open_library(self.data, self.corpus)
        if self.search:
            self._tools = web_tools(self.search, self.search_url, self.search_key, self.allow_networks, self)
            self.replay_safe = False  # type: ignore[misc]  # Another machine's cache may hold another day's web.
        else:
            require(
                corpus, f"{self.data} comes with no pages. Give env.corpus=FOLDER, or env.search and env.search_url."
            )
            assert corpus is not None
            self._tools = local_tools(corpus, self)

    def task_count(self) -> int:
        return len(self._set.questions)

    def tasks(self, split: Split) -> Sequence[int]:
        """Returns a split's tasks. A question about an attached file is in neither, since the tools cannot open one."""
        self._set.warn_of_plain_text()
        questions = self._set.questions
        own_splits = self._set.splits
        if self.holdout is None and any(question.canary for question in questions):
            own_splits = [
                "test" if question.canary or is_held_out(normalise(question.text), HOLDOUT) else named or "train"
                for question, named in zip(questions, own_splits, strict=True)
            ]
        identities = (question.subject or normalise(question.text) for question in questions)
        tasks = split_by_content(identities, split, HOLDOUT if self.holdout is None else self.holdout, own_splits)
        tasks[:] = (task for task in tasks if not questions[task].attachment)
        return tasks

    def helper_roles(self) -> Sequence[str]:
        return ("judge",) if self.grader == "judge" else ()

    def shows_images(self) -> bool:
        return self.mode == "snapshot"

    def reset(self, task: int, seed: int) -> Start:
        self._set.warn_of_plain_text()
        self._question = self._set.questions[task]
        self._used = 0
        self._obtained: list[str] = []
        # Gold pages are known only in the site that comes with the questions.
        self._gold = {} if self.corpus or self.search else self._question.support
        rules = RULES.format(budget=self.budget)
        question = f"Question: {self._question.text}"
        return Start([{"role": "system", "content": rules}, {"role": "user", "content": question}])

    def step(self, action: Message) -> Step:
        name, argument = read_action(action)
        if name == "answer" and says_nothing(argument) and not matches(argument, self._question.answer):
            name = ""
        if name == "answer" or self._used == self.budget:
            return self._end(argument if name == "answer" else None)
        self._used += 1
        message: Message = {"role": "user", "content": NO_ACTION}
        evidence: list[str] = []
        if name:
            result = self._tools.search(argument, self.results) if name == "search" else self._tools.fetch(argument)
            message |= {"content": result.text} | ({"images": result.images} if result.images else {})
            evidence = result.evidence
        self._obtained = list(dict.fromkeys(self._obtained + evidence))
        # A message of its own would follow the images, but many templates refuse two of one role in a row.
        message["content"] += f"\n\n{DEMAND}" * (self._used == self.budget)
        metrics = {"valid": float(bool(name))} | ({"fetched": float(bool(evidence))} if name == "fetch" else {})
        return Step([message], info=self._info(KINDS[name]) | {"evidence": evidence}, metrics=metrics)

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        """Searches for each gold page that no result has listed yet, reads it, and then answers."""
        require(self._gold, "Only the generated site and HotpotQA have a demonstrator. Give sft.data=FILE.")
        said = [message["content"] for message in messages if message["role"] == "assistant"]
        for url, title in self._gold.items():
            if f"fetch:{url}" not in self._obtained and self._used < self.budget:
                listed = f"search:{url}" in self._obtained or f"search[{title}]" in said
                return f"fetch[{url}]" if listed else f"search[{title}]"
        return self.gold_answer()

    def gold_answer(self) -> str:
        return f"Answer: {' '.join(self._question.answer.split())}"

    def snapshot(self) -> Any:
        return {"used": self._used, "obtained": list(self._obtained)}

    def restore(self, snapshot: Any) -> None:
        self._used = snapshot["used"]
        self._obtained = list(snapshot["obtained"])

    def close(self) -> None:
        self._tools.close()

    def _check_back_end(self) -> None:
        require(not (self.corpus and self.search), "Give env.corpus or env.search, and not both.")
        require(
            bool(self.search) == bool(self.search_url),
            "A search service needs both env.search (searxng or serper) and env.search_url. There is no default.",
        )
        require(
            self.search or not (self.search_key or self.allow_networks),
            "env.search_key and env.allow_networks are for env.search. A local corpus loads nothing from outside.",
        )
        require(self.data or not (self.corpus or self.search), "env.corpus and env.search need questions in env.data.")

    def _end(self, answer: str | None) -> Step:
        """Grades the answer and returns the final step. `answer` is None if the budget ran out without one."""
        question = self._question
        right = answer is not None and matches(answer, question.answer)
        if answer is not None and not right and self.grader == "judge":
            right = judged(self.helper_llm("judge"), question.text, answer, question.answer)
        info = self._info("invalid" if answer is None else "final") | {"answered": answer is not None}
        metrics = {"answered": float(answer is not None), "tool_calls": float(self._used)}
        if support := [f"fetch:{url}" for url in self._gold]:
            info["support"] = support
            metrics["gold_read"] = sum(unit in self._obtained for unit in support) / len(support)
        return Step(reward=float(right), done=True, success=right, info=info, metrics=metrics)

    def _info(self, kind: str) -> dict[str, Any]:
        """Returns a turn's `info`. It holds the canary, so that stored episodes can be kept out of training data."""
        canary = {"canary": self._question.canary} if self._question.canary else {}
        return {"kind": kind, "budget_used": self._used / self.budget, **canary}
