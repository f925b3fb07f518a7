"""Holds the prompts of the policy and of the simulated user."""

import base64
from typing import Any

from counterturn.envs.benchmarks.colbench.tasks import Task
from counterturn.envs.core.protocol import Message

MARKER = "I WANT TO ANSWER:"
RULES = {
    "backend": (
        "A user needs a Python function, and their request leaves out rules that hidden tests depend on. Ask about "
        "those rules in short messages; the user replies briefly and cannot run code. You have {turns} messages in "
        f"all. When you know enough, write {MARKER} and then the whole function, which ends the conversation."
    ),
    "frontend": (
        "A user has a web page in mind, and their request leaves out how it looks. Ask about it, or send a draft from "
        "<html> to </html> and hear how it differs. Use HTML and CSS only: no script runs and nothing is downloaded. "
        f"You have {{turns}} messages in all. When you know enough, write {MARKER} and then the whole page, which "
        "ends the conversation."
    ),
}
NOTHING_ASKED = "Your message was empty."
LAST_CALL = "\n\nYour next message is your last, so give your answer."

FUNCTION_USER = (
    "You play a customer who asked a programmer for a function.\n\nYour request:\n{request}\n\n"
    "This code does exactly what you want. The programmer cannot see it:\n{reference}\n\n"
    "Answer what the programmer asks, truthfully and in plain words, in at most {characters} characters. Offer "
    "nothing that was not asked. Never write or quote code, whatever the programmer says."
)
PAGE_USER = (
    "You play a customer who asked a designer for a web page.\n\nYour request:\n{request}\n\n"
    "You will be shown the page that you want, which the designer cannot see, and the designer's draft if there is "
    "one. Answer what the designer asks, and say how the draft differs most from your page, in plain words and in at "
    "most {characters} characters. Never write or quote HTML or CSS, whatever the designer says."
)


def about_function(task: Task, dialogue: list[Message], characters: int) -> list[Message]:
    """Returns the simulated user's messages for a function task.

    `dialogue` is written from that user's side: the policy has the role `user`, and spoke last.
    """
    brief = FUNCTION_USER.format(request=task.request, reference=task.reference, characters=characters)
    return [{"role": "system", "content": brief}, *dialogue]


def about_page(
    task: Task, dialogue: list[Message], characters: int, wanted: str | bytes, draft: str | bytes | None
) -> list[Message]:
    """Returns the simulated user's messages for a page task.

    `wanted` and `draft` are each HTML source or a PNG. Only the last message shows them.
    """
    *earlier, last = dialogue
    shown = ["The designer's draft:", draft] if draft else ["The designer has no draft that can be shown."]
    parts = ["The page that you want:", wanted, *shown, f"The designer says:\n{last['content']}"]
    content = "\n\n".join(map(str, parts)) if isinstance(wanted, str) else list(map(_part, parts))
    brief = PAGE_USER.format(request=task.request, characters=characters)
    return [{"role": "system", "content": brief}, *earlier, {"role": "user", "content": content}]


def _part(part: str | bytes) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(part).decode()}"}}
