"""A tool-using workload of fixed size: a long prompt that a group shares, and many short turns."""

import json
import random
from dataclasses import dataclass

from counterturn.envs import Environment, Start, Step

VERBS = ["find", "update", "cancel", "refund", "archive"]
RECORDS = ["order", "invoice", "ticket", "parcel", "account", "voucher"]
STATES = ["open", "paid", "late", "lost", "sent", "void"]


def schema(verb, record):
    return {
        "name": f"{verb}_{record}",
        "description": f"Use this to {verb} one {record} of the customer, once they have confirmed its number.",
        "parameters": {
            "type": "object",
            "properties": {
                "number": {"type": "integer", "description": f"The number that is printed on the {record}."},
                "note": {"type": "string", "description": "A remark for the next clerk."},
            },
            "required": ["number"],
        },
    }


@dataclass
class HelpDesk(Environment):
    """Lists tools in the system prompt, and answers every reply as if it were a call of one. It never ends an episode.

    A small model rarely writes a valid call, so its episodes would otherwise end at once. Results and rewards follow
    from the replies, so that a group's episodes differ and do not tie.
    """

    tools: int = 8

    def task_count(self):
        return 1000

    def reset(self, task, seed):
        chosen = random.Random(seed).sample([(verb, record) for verb in VERBS for record in RECORDS], self.tools)
        listing = "\n".join(json.dumps(schema(*pair)) for pair in chosen)
        rules = f"You are the clerk of a shop's help desk. Call one of these tools in each turn.\n{listing}"
        request = f"Please sort out everything that belongs to order {task}."
        return Start([{"role": "system", "content": rules}, {"role": "user", "content": request}])

    def step(self, action):
        rng = random.Random(action["content"])
        result = f"{rng.choice(RECORDS)}: {rng.choice(STATES)}"
        return Step([{"role": "user", "content": result}], reward=rng.random())
