"""A simulated user in this process, whose replies are given."""

import itertools

from counterturn.envs.core.llm import LLMChannel
from counterturn.envs.core.protocol import LLM_CHANNEL


class ScriptedUser(LLMChannel):
    def __init__(self, game, *replies):
        super().__init__("", ["user"])
        self.replies, self.heard = itertools.cycle(replies), []
        setattr(game, LLM_CHANNEL, self)

    def complete(self, role, request):
        self.heard.append(request["messages"])
        return {"choices": [{"message": {"content": next(self.replies)}}]}
