"""Small stand-ins for three of UserRL's packages. Like those, they swallow errors and hold the answer in `info`."""

import ast
import json
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

from counterturn.envs.benchmarks.usergym.adapter import UserGym
from counterturn.envs.core.llm import LLMChannel
from counterturn.envs.core.protocol import LLM_CHANNEL

FUNCTIONS = [
    {"id": f"f{n}", "rule": f"a + b + c + d + {n}", "test_case": [1, 2, 3, 4], "expected_result": 10 + n}
    for n in range(480)
]
ENTITIES = [
    {"id": f"e{n}", "title": f"Quince{n}", "description": "It is a fruit.", "target_entity": f"Quince{n}, a fruit"}
    for n in range(40)
]
QUESTIONS = [{"id": "q", "question": "Where does the river Ould rise?", "answer": "Mount Harrow"}]
DOCUMENTS = [
    {"title": "Rivers", "text": "A river runs to the sea, as the next river does."},
    {"title": "Ould", "text": "filler " * 150 + "The river Ould rises on Mount Harrow."},
]


class StandIn:
    def __init__(self, config):
        self.config = config
        getattr(self, f"_load_{self.holder}")()

    def reset(self):
        (self.task,) = getattr(self, self.holder)
        self.best_score, self.answered_correctly = 0, False
        return {"feedback": "Welcome.", **self.task}, self.task

    def step(self, action):
        verb, _, text = action.partition(" ")
        try:
            feedback, reward, usable = *getattr(self, verb.strip("[]"))(text), True
        except Exception:
            feedback, reward, usable = "Try again.", 0, False
        self.best_score, self.answered_correctly = reward, reward == 1
        return {"feedback": feedback, **self.task}, reward, reward == 1, False, self.task | {"judge_success": usable}

    def finish(self, _):
        return f"It was {self.task}", 0

    def consult(self, prompt):
        client = sys.modules[f"{self.package}.env.prompts"].OpenAI(api_key="none", base_url=self.config.base_url)
        messages = [{"role": "user", "content": prompt}]
        reply = client.chat.completions.create(model="any", messages=messages, temperature=0.0, timeout=10)
        return ast.literal_eval(reply.choices[0].message.content)


class FunctionEnv(StandIn):
    package, holder, file, data = "functiongym", "functions", "functions.json", FUNCTIONS

    def _parse_numbers(self, text):
        return [float(own) for own in re.findall(r"-?[\d.]*\d", text)]

    def action(self, text):
        return "Noted.", 0

    search = action

    def answer(self, text):
        return "Checked.", int(text == str(self.task["expected_result"]))


class TelepathyEnv(StandIn):
    package, holder, file, data = "telepathygym", "entities", "all_entities_refined.json", ENTITIES

    def action(self, text):
        return self.consult(f"Question: {text}")["response"], 0

    def answer(self, text):
        reply = self.consult(f"Guess: {text}")
        return reply["feedback"], int(reply["judgment"] == "Yes")


class SearchEnv(StandIn):
    package, holder, file, data = "searchgym", "questions", "questions.json", QUESTIONS

    def search(self, text):
        return self._handle_search_action(f"[search] {text}")

    def answer(self, text):
        reply = self.consult(f"{text} = <correct_answer>".replace("<correct_answer>", self.task["answer"]))
        return "Checked.", int(reply["judgment"] == "Yes")


def install_stand_ins(monkeypatch, folder):
    """Makes the three gyms importable in this process, for one test."""
    for maker in (FunctionEnv, TelepathyEnv, SearchEnv):
        data = folder / maker.package / "data"
        data.mkdir(parents=True)
        (data / maker.file).write_text(json.dumps(maker.data))
        for name in (f"{maker.package}.utils", f"{maker.package}.env.prompts", maker.package):
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        module.__spec__ = ModuleSpec(maker.package, None, origin=str(data.with_name("__init__.py")))
        module.get_default_config = lambda: SimpleNamespace(max_search_results=5)
        setattr(module, maker.__name__, maker)


class ScriptedLine(LLMChannel):
    """Answers in place of the gateway. `reply(prompt)` gives the text."""

    def __init__(self, reply, roles):
        super().__init__("http://127.0.0.1:9/unused", list(roles))
        self.reply, self.prompts = reply, []

    def complete(self, role, request):
        self.prompts.append(request["messages"][-1]["content"])
        return {"choices": [{"message": {"content": self.reply(self.prompts[-1])}}]}


def begun(reply=None, task=0, seed=0, **keys):
    """An environment after `reset`, its first messages, and the prompts that its helper LLM gets."""
    environment = UserGym(**keys)
    setattr(environment, LLM_CHANNEL, line := ScriptedLine(reply, environment.helper_roles()))
    return environment, environment.reset(task, seed), line.prompts


def say(environment, text):
    return environment.step({"role": "assistant", "content": text})


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
