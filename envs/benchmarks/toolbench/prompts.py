"""Holds the policy's prompts, and the Finish function with which it ends an episode."""

import json

from counterturn.envs.benchmarks.toolbench.tasks import FINISH, Request, Response, Task, schema
from counterturn.envs.core.protocol import Start
from counterturn.envs.toolkit.calls import Call

RULES = (
    "Meet the user's request with the functions. You have {calls} calls. Then call Finish, alone in its turn. "
    "The user sees only its final_answer, so put there the facts that were asked for."
)
LISTING = 'Write a call as <tool_call>{"name": NAME, "arguments": {...}}</tool_call>. The functions are:'
ANSWER, GIVE_UP = "give_answer", "give_up_and_restart"
FINISH_SCHEMA = schema(
    FINISH,
    "Ends the task, with an answer or by giving up.",
    {"return_type": {"type": "string", "enum": [ANSWER, GIVE_UP]}, "final_answer": {"type": "string"}},
    ["return_type"],
)

NO_CALL = "Call a function, or Finish."
NO_CALLS_LEFT = "\nNo calls are left. Call Finish."
NO_FUNCTION = "There is no such function."
BAD_FINISH = f"Call Finish alone, with return_type {ANSWER} and a text as final_answer, or with return_type {GIVE_UP}."
TOO_LONG = "The arguments are too long."
NOT_PLAIN = "An argument needs a plain name, and its text may hold no double quote and no backslash."
UNRECORDED = Response(error="There is no response for these arguments.")
NEUTRAL = "I will look this up."


def start(task: Task, calls: int, *, in_prompt: bool) -> Start:
    """Returns the first prompt.

    With `in_prompt`, the system message lists the functions in place of the chat template.
    """
    functions = [*task.functions.values(), FINISH_SCHEMA]
    rules = RULES.format(calls=calls)
    if in_prompt:
        rules = "\n".join([rules, LISTING, *(json.dumps(function, ensure_ascii=False) for function in functions)])
    messages = [{"role": "system", "content": rules}, {"role": "user", "content": task.query}]
    return Start(messages, [] if in_prompt else [{"type": "function", "function": function} for function in functions])


def final_answer(call: Call) -> str | None:
    """Returns the answer in a call of Finish, "" if it gives up, or None for anything but a valid call of Finish."""
    if call.name != FINISH:
        return None
    kind = call.arguments.get("return_type", ANSWER)
    answer = call.arguments.get("final_answer")
    return "" if kind == GIVE_UP else answer if kind == ANSWER and isinstance(answer, str) else None


def finish(answer: str) -> Request:
    """Returns the call of Finish that gives this answer, or that gives up if it is empty."""
    return Request(FINISH, {"return_type": ANSWER, "final_answer": answer} if answer else {"return_type": GIVE_UP})
