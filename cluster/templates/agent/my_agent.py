"""An agent that plays higher and lower. Put your own in its place: it needs nothing from Counterturn."""

import re
from typing import Any

from openai import OpenAI

client = OpenAI()  # Under Counterturn it reaches the policy, whatever model it names.

RULES = "I have picked one of P1 P2 P3 P4. Find it: each turn, write Answer: and its name."


def solve(task: dict[str, int]) -> dict[str, float]:
    """Plays one task, which is a line of my_tasks.jsonl, and returns the reward. It may also be async."""
    messages: list[Any] = [{"role": "user", "content": RULES}]
    for guesses in (1, 2, 3):
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
        named = re.findall(r"Answer: P([1-4])", reply.content or "")  # The policy may write anything.
        if named and int(named[-1]) == task["secret"]:
            return {"reward": 1.0, "guesses": guesses}  # Any further number is logged: this one as env_guesses.
        hint = "Name one." if not named else "Higher." if int(named[-1]) < task["secret"] else "Lower."
        messages += [reply, {"role": "user", "content": hint}]
    return {"reward": 0.0, "guesses": 3}
