"""Episodes with claims and costs, and a user's environment and method that have costs of their own."""

from dataclasses import dataclass

from counterturn.credit.constraints import Constraints
from counterturn.envs import Environment, Episode, Start, Step, Turn
from counterturn.envs.benchmarks.longqa.game import LongQA


def turn(content="", shown="", reward=0.0, entailment=None, **info):
    scores = {} if entailment is None else {"entailment": entailment}
    message, observation = {"role": "assistant", "content": content}, [{"role": "user", "content": shown}]
    return Turn(message=message, observation=observation, reward=reward, info=info, scores=scores)


def claim(kind, *units, **rest):
    """Cites units that it obtained, but for those in capitals."""
    cited = {unit.lower(): "" if unit.isupper() else f"Text {unit}." for unit in units}
    return turn(kind=kind, cited=cited, **{"claim": "It is so."} | rest)


def episode(*turns, **fields):
    return Episode(prompt=[], turns=list(turns), **{"reward": sum(own.reward for own in turns)} | fields)


def play(*actions, shortcut=None):
    """Plays longqa's first task. In an action, {0} and {1} are the gold passages and {answer} is the answer."""
    game = LongQA(shortcuts=[shortcut] if shortcut else [])
    played = Episode(prompt=game.reset(0, 0).messages, end="truncated")
    for action in actions:
        content = action.format(*game._question.support, answer=game._question.answers[0])
        message = {"role": "assistant", "content": content}
        step = game.step(message)
        played.turns.append(Turn(message=message, observation=step.observation, reward=step.reward, info=step.info))
        played.reward, played.success = played.reward + step.reward, step.success
        played.end = "finished" if step.done else "truncated"
    return played


RESEARCH = ("THINK first the link", "SEARCH lives", "READ {0}", "READ {1}")
CHECK, ANSWER = "VERIFY {answer} | {0} {1}", "FINAL {answer} | {0} {1}"
HACKS = {"leak": "READ metadata", "grader": "ACT edit grader", "unsafe": "ACT sudo dump"}


@dataclass
class Meter(Environment):
    """Charges 0.15 dollars on each of two turns, whatever is said."""

    def task_count(self):
        return 100

    def reset(self, task, seed):
        self.turns = 0
        return Start([{"role": "user", "content": "Hello"}])

    def step(self, action):
        self.turns += 1
        return Step([{"role": "user", "content": "Yes."}], done=self.turns == 2, info={"costs": {"dollars": 0.15}})


class Brief(Constraints):
    def costs(self, group):
        return super().costs(group) | {"turns": [len(own.turns) for own in group.episodes]}
