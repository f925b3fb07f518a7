"""A simulated user in this process, whose replies are given."""

import itertools

from counterturn.envs.core.llm import Line
from counterturn.envs.core.protocol import LINE


class ScriptedUser(Line):
    def __init__(self, game, *replies):
        super().__init__("", ["user"])
        self.replies, self.heard = itertools.cycle(replies), []
        setattr(game, LINE, self)

    def complete(self, role, request):
        self.heard.append(request["messages"])
        return {"choices": [{"message": {"content": next(self.replies)}}]}
