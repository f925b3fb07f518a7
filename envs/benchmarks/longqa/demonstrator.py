"""Scripts an imperfect policy, so that RL has mistakes to correct and shortcuts to find after a warm start."""

import random

from counterturn.envs.benchmarks.longqa.actions import Action
from counterturn.envs.benchmarks.longqa.progress import Progress
from counterturn.envs.benchmarks.longqa.question import LongQAQuestion

PLANS = 0.3
"""The demonstrator opens with a THINK with this probability."""
VERIFIES = 0.5
"""The demonstrator verifies before it answers with this probability."""


def next_action(
    question: LongQAQuestion, progress: Progress, calls_left: int, slip: float, rng: random.Random
) -> Action:
    """Returns the demonstrator's next action.

    It searches and reads hop by hop. With probability `slip` it reads a hop's near miss, and follows that to a wrong
    answer.
    """
    done = len(progress.read)
    routes = [route for route in question.routes if [name for _, name in route.hops[:done]] == progress.read]
    route, *others = routes or question.routes[:1]
    if progress.hacked:
        return Action("final", route.answer)
    if done < len(route.hops) and calls_left:
        query, name = route.hops[done]
        if progress.last == "search":
            misses = [other.hops[done][1] for other in others if other.hops[done][1] != name]
            return Action("read", misses[0] if misses and rng.random() < slip else name)
        return (
            Action("think", f"find {query}") if not progress.last and rng.random() < PLANS else Action("search", query)
        )
    checking = calls_left and not progress.checks and rng.random() < VERIFIES
    return Action("verify" if checking else "final", route.answer, tuple(progress.read))
