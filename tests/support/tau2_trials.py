"""Plays many episodes in one process of τ²-bench's interpreter: `tau2_trials.py TRIAL OPTIONS_AS_JSON` prints JSON."""

import json
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tau2_scripts import GOODBYE, call_text, calling, gateway, gold, obliging_user, verdicts

from counterturn.envs.benchmarks.tau2 import package
from counterturn.envs.benchmarks.tau2.adapter import Tau2
from counterturn.envs.core.llm import LLMChannel
from counterturn.envs.core.protocol import LLM_CHANNEL

ODD = [None, True, -1, 0, 1e308, 10**400, "", "nan", "9**9**9**9", "\ud800", [], [[]], [1], {}, {"a": None}, [{}]]


def play(url, options, task, texts):
    environment = Tau2(**options)
    setattr(environment, LLM_CHANNEL, LLMChannel(url, list(environment.helper_roles())))
    start, steps = environment.reset(task, 0), []
    for text in texts:
        steps.append(environment.step({"role": "assistant", "content": text}))
        if steps[-1].done:
            break
    json.dumps([step.observation for step in steps], ensure_ascii=False).encode()
    return start, steps


def records(options):
    return [json.loads(record) for record in Tau2(**options)._tasks.records]


def helpers(met, log=None):
    def reply(role, request):
        if log is not None:
            log.append([role, request["messages"], request.get("tools")])
        return obliging_user(request) if role == "user" else verdicts(request, met)

    return gateway(reply)


def scores(options):
    """Each task's reward for its solution, for a mere goodbye and for silence, on several threads at once."""
    every = options.pop("every", 1)
    tasks, result = dict(list(enumerate(records(options)))[::every]), {}
    policies = {"gold": gold, "goodbye": lambda _: [GOODBYE], "silence": lambda _: ["", ":"] * 5}
    for name, policy in policies.items():
        with helpers(met=name != "goodbye") as url, ThreadPoolExecutor(3) as threads:
            played = [threads.submit(play, url, options, i, policy(task)) for i, task in tasks.items()]
            ends = [future.result()[1][-1] for future in played]
        assert all(end.done for end in ends)
        result[name] = {task["id"]: end.reward for task, end in zip(tasks.values(), ends, strict=True)}
    return result


def mangled(options):
    """Solutions with odd values among their arguments, and calls of every tool. Gives how each episode ended."""
    rng, ends = random.Random(0), []
    tasks = records(options)
    with helpers(met=True) as url:
        tools = [tool["function"] for tool in play(url, options, 0, [])[0].tools]
        for number in range(0, 60, 7):
            task = tasks[number % len(tasks)]
            actions = [*(task["evaluation_criteria"].get("actions") or [])]
            known = {"customer_id": "C1001", "line_id": "L1002"}
            known |= {key: value for action in actions for key, value in action["arguments"].items()}
            texts = gold(task)[:-1]
            for tool in tools * 3:
                keys = list(tool["parameters"]["properties"])
                arguments = {key: known.get(key, "x") for key in keys} | {rng.choice(keys or ["a"]): rng.choice(ODD)}
                texts.insert(rng.randint(0, len(texts)), call_text(tool["name"], arguments))
            steps = play(url, options | {"max_errors": 999}, number % len(tasks), [*texts, GOODBYE])[1]
            ends.append(steps[-1].info["end"])
    return ends


def new_bill(options):
    """Asks for the payment of a bill that the episode made, whose number the evaluator's replay will not have."""

    def act(name, **arguments):
        step = environment.step(
            {"role": "assistant", "content": call_text(name, {"customer_id": "C1003", **arguments})}
        )
        assert not step.metrics["errors"], step.observation
        return step.observation[0]["content"]

    with helpers(met=True) as url:
        setattr(environment := Tau2(**options), LLM_CHANNEL, LLMChannel(url, ["user"]))
        environment.reset(0, 0)
        before = json.loads(act("get_customer_by_id"))
        act("refuel_data", line_id=before["line_ids"][0], gb_amount=1)
        (bill,) = set(json.loads(act("get_customer_by_id"))["bill_ids"]) - set(before["bill_ids"])
        act("send_payment_request", bill_id=bill)
        end = environment.step({"role": "assistant", "content": GOODBYE})
    return {"reward": end.reward, **end.info}


def leftovers(options):
    """What is left after episodes that were abandoned midway."""
    with helpers(met=True) as url:
        threads, variables = threading.active_count(), dict(os.environ)
        for task in range(5):
            play(url, options, task, ["Hello?"])
        return {
            "threads": threading.active_count() - threads,
            "variables": sorted(set(os.environ.items()) ^ set(variables.items())),
            "modules": sorted({"litellm", "openai", "httpx", "requests", "pandas", "fastapi"} & set(sys.modules)),
        }


def cost(options):
    """CPU seconds to start and to play a solution, and the peak resident size over ten episodes."""
    tasks = records(options)[:10]
    package.load(options["data"].resolve())
    start = time.process_time()
    with helpers(met=True) as url:
        for number, task in enumerate(tasks):
            play(url, options, number, gold(task))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
    return {"start": round(start, 2), "episode": round((time.process_time() - start) / 10, 2), "megabytes": peak}


def ours(options):
    """All that policy, user and judge are sent in one task's solution."""
    task, log = options.pop("task"), []
    with helpers(True, log) as url:
        start, steps = play(url, options, task, gold(records(options)[task]))
    heard = [message["content"] for step in steps[:-1] for message in step.observation]
    return _comparable(start.messages, start.tools, heard, log, steps[-1].reward)


def theirs(options):
    """The same from the makers' own runner, whose LLM calls are answered in this process."""
    number = options.pop("task")
    task = records(options)[number]
    os.environ.update(TAU2_DATA_DIR=str(options["data"]), LITELLM_LOCAL_MODEL_COST_MAP="True")
    import litellm
    import tau2

    texts, log, seen = iter(gold(task)), [], []

    def completion(model, messages, tools, **_):
        if model == "policy":
            seen.append((messages, tools))
            answer = next(texts)
            if answer.startswith("<tool_call>"):
                answer = calling(*json.loads(answer[len("<tool_call>") : -len("</tool_call>")]).values())
        else:
            log.append([role := "user" if model == "user" else "judge", messages, tools])
            answer = obliging_user({"messages": messages}) if role == "user" else verdicts({"messages": messages}, True)
        message = {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
        return litellm.ModelResponse(model="gpt-4o", choices=[{"message": message}])

    tau2.utils.llm_utils.completion = completion
    config = tau2.TextRunConfig(domain=options["domain"], llm_agent="policy", llm_user="user")
    run = tau2.runner.run_simulation(tau2.runner.build_text_orchestrator(config, tau2.Task.model_validate(task)))
    (prompt, tools), (last, _) = seen[0], seen[-1]
    heard = [message["content"] for message in last[len(prompt) :] if message["role"] != "assistant"]
    return _comparable(prompt, tools, heard, log, run.reward_info.reward)


def _comparable(prompt, tools, heard, log, reward):
    def said(messages):
        return [
            [own["role"], own["content"] or "", [call["function"] for call in own.get("tool_calls") or []]]
            for own in messages
        ]

    asked = [[role, said(messages), offered] for role, messages, offered in log]
    return {"prompt": said(prompt), "tools": tools, "heard": heard, "asked": asked, "reward": reward}


def _loopback_only(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print(f"Something looked up {arguments[0]}.", file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    sys.addaudithook(_loopback_only)
    keys = json.loads(sys.argv[2])
    print(json.dumps(globals()[sys.argv[1]](keys | {"data": Path(keys["data"])})))
