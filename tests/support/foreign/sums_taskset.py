"""A taskset for verifiers: a sum in one turn, which its own grader scores, and with `tools` a calculator."""

import verifiers.v1 as vf
from verifiers.v1.utils.score import verify_boxed_math_answer

__all__ = ["Sums"]


class Calculator(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def add(self, left: int, right: int) -> int:
        """Adds two numbers."""
        return left + right


class Data(vf.TaskData):
    answer: str


class Sum(vf.Task[Data]):
    @vf.reward
    async def right(self, task, trace):
        if trace.last_reply == "crash":
            raise OSError("The disk is full.")
        return verify_boxed_math_answer(trace.last_reply, task.answer)

    @vf.reward(weight=0.25)
    async def turns(self, trace):
        return trace.num_turns


class Config(vf.TasksetConfig):
    first: int = 0
    tools: bool = False


class Sums(vf.Taskset[Sum, Config]):
    def load(self):
        for number in range(self.config.first, 50):
            yield Sum(Data(prompt=f"{number} + 2?", system_prompt="Box it.", answer=str(number + 2)), self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Calculator(vf.SharedToolsetConfig())] if config.tools else []


if __name__ == "__main__":
    Calculator.run()
