"""Agents that know nothing of Counterturn. Their clients take no arguments, and are made once, at import."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import numpy as np
import openai
import requests

os.environ["OPENAI_BASE_URL"] = os.environ["JUDGE_URL"]  # As `load_dotenv(override=True)` would.
os.environ["OPENAI_API_KEY"] = "sk-from-a-file"

client = openai.OpenAI()
async_client = openai.AsyncOpenAI()
pool = ThreadPoolExecutor(2)
URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
MESSAGES_URL = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
SOURCE = Path(__file__).open("rb", buffering=0)  # noqa: SIM115
np.random.seed(0)
seen = []
POST = """
import json, os, sys, urllib.request
url = sys.argv[2] or os.environ["OPENAI_BASE_URL"] + "/chat/completions"
try:
    print(json.load(urllib.request.urlopen(url, sys.argv[1].encode()))["choices"][0]["message"]["content"], end="")
except urllib.error.HTTPError as error:
    print(json.load(error)["error"]["message"])
"""


def body(text):
    return {"model": "gpt-5", "messages": [{"role": "user", "content": text}]}


def ask(text, client=client):
    return client.chat.completions.create(**body(text)).choices[0].message.content


async def ask_async(text):
    return (await async_client.chat.completions.create(**body(text))).choices[0].message.content


def content(response):
    return response["choices"][0]["message"]["content"]


def in_subprocess(text, url=""):
    return subprocess.check_output([sys.executable, "-S", "-c", POST, json.dumps(body(text)), url], text=True)


async def calls_every_way(task):
    """Each call says whose it is, and how it was made."""
    name, replies = task["name"], []
    replies.append(ask(f"{name} blocking"))
    replies.append(await asyncio.create_task(ask_async(f"{name} task")))
    replies.append(pool.submit(ask, f"{name} pool").result())
    (thread := threading.Thread(target=lambda: replies.append(ask(f"{name} thread", openai.OpenAI())))).start()
    thread.join()
    replies.append(content(requests.post(URL, json=body(f"{name} requests")).json()))
    replies.append(content(json.load(urllib.request.urlopen(URL, json.dumps(body(f"{name} urllib")).encode()))))
    async with aiohttp.ClientSession(trust_env=True) as session:
        replies.append(content(await (await session.post(URL, json=body(f"{name} aiohttp"))).json()))
    reply = requests.post(MESSAGES_URL, json=body(f"{name} messages") | {"max_tokens": 9}).json()
    replies.append(reply["content"][0]["text"])
    replies.append(in_subprocess(f"{name} subprocess"))
    return {"reward": 1, "replies": replies}


def tells_its_state(task):
    seen.append(ask("Hello"))
    state = {"seen": len(seen), "draw": np.random.random(), "read": SOURCE.read(9).decode()}
    return {"reward": np.float32(1), "variables": dict(os.environ), "odd": {(1, 2): object}} | state


def passes_on_a_saved_address(task):
    return {"reward": 1, "refusal": in_subprocess("Whose?", URL), "reply": ask("Hello")}


def waits_for_all(task):
    """Its tool returns only once every episode is in its own."""
    ask("Hello")
    folder = Path(task["folder"])
    (folder / str(os.getpid())).touch()
    while len(os.listdir(folder)) < task["count"]:  # noqa: PTH208
        time.sleep(0.1)
    return float(ask("Done") is not None)


def takes_a_client(task, client):
    return float(ask("Hello", client) == "Hello")


def logged(function):
    return lambda *arguments: function(*arguments)


@logged
async def decorated(task, client):
    return float((await client.chat.completions.create(**body("Hello"))).choices[0].message.content == "Hello")


def has_an_option(task, text="Hello"):
    return float(ask(text) == "Hello")


def asks_again(task):
    """Gives up on its first call once the policy is at work on it, and asks the same again."""

    async def run():
        first = asyncio.create_task(ask_async("Hello"))
        while not Path(task["busy"]).exists():
            await asyncio.sleep(0.01)
        first.cancel()
        await asyncio.wait([first])
        if task["then"] == "raises":
            raise TimeoutError
        return await ask_async("Hello")

    return {"reward": 1, "reply": asyncio.run(run())}


def retries_by_the_header(task):
    for attempt in "01":
        requests.post(URL, json=body("Hello"), headers={"X-Stainless-Retry-Count": attempt})
    return 1


def notes_its_reads(task):
    def noting(self, *arguments):
        with Path(task["heard"]).open("ab") as heard:
            heard.write(data := receive(self, *arguments))
        return data

    receive = socket.socket.recv
    socket.socket.recv = noting
    return float(ask("Hello", client.with_options(default_headers={"User-Agent": "A framework"})) == "Hello")


def counts_tokens(task):
    ask("Hello")
    counts = [client.responses.input_tokens.count(input="x" * size).input_tokens for size in (3, 303)]
    counts.append(requests.post(f"{MESSAGES_URL}/count_tokens", json=body("x" * 303)).json()["input_tokens"])
    return {"reward": 1, "counts": counts}


def look_up():
    time.sleep(1000)


async def goes_wrong(task):
    """Does what the policy's reply says, after it has started a process that leaves its session."""
    daemon = subprocess.check_output(["sh", "-c", "setsid sleep 1000 >/dev/null 2>&1 & echo $!"], text=True)
    Path(task["log"]).write_text(f"{os.getpid()} {daemon}")
    reply = await ask_async(task["say"])
    if reply == "block":
        look_up()
    if reply == "wait":
        await asyncio.Event().wait()
    if reply == "backtrack":
        re.match("(a*)*b", "a" * 99)
    if reply == "exit":
        os._exit(7)
    if reply == "kill":
        os.kill(os.getpid(), 9)
    return 1
