"""Serves the three APIs to the official SDKs over loopback, with a script in place of the policy."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import anthropic
import openai

from counterturn.envs import InputError
from counterturn.envs.agent.apis.routes import Apis
from counterturn.envs.agent.joining import next_step
from counterturn.envs.toolkit.completions import listen
from counterturn.learner.chat.tool_calls import calling

from support.conversations import FUNCTION, SCHEMA, TOOLS, user

CALLS = [("look_up", {"word": "cat"}), ("look_up", {"word": "ünï"})]
THOUGHTFUL = calling("<think>\nHm.\n</think>\n\nWait.", CALLS, 0)
PLAIN = {"role": "assistant", "content": "Done."}
USAGE = {"context": 7, "action": 3, "cut": False}
ACTIONS = [
    THOUGHTFUL,
    calling("", CALLS[:1], 1),
    PLAIN,
    {"role": "assistant", "content": ""},
    {"role": "assistant", "content": "<think>Still", "usage": USAGE | {"cut": True}},
]
HELLO = {
    "chat/completions": {"messages": [user("Hello")], "tools": TOOLS},
    "responses": {"input": "Hello", "tools": [{"type": "function", **FUNCTION}], "reasoning": {"summary": "auto"}},
    "messages": {
        "messages": [user("Hello")],
        "tools": [{"name": "look_up", "description": FUNCTION["description"], "input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
    },
}


class Server:
    """Answers each call with the next of its actions, and with the overflow once it has none left."""

    def __init__(self, actions):
        self.apis = Apis()
        self.actions = [{"usage": USAGE} | action for action in actions]
        self.requests = []

    async def serve(self, call):
        path = call.match_info["path"]
        if listing := self.apis.listing(path):
            return listing
        api = self.apis.at(path)
        try:
            self.requests.append(request := api.read(await call.json()))
        except InputError as error:
            return api.refuse(str(error))
        if len(self.requests) > len(self.actions):
            return api.overflow("Too long.")
        return api.respond(request, self.actions[len(self.requests) - 1])

    def steps(self):
        triples = zip(self.requests, self.actions, self.requests[1:], strict=False)
        return [next_step(*triple, concurrent=False) for triple in triples]


@asynccontextmanager
async def clients(server):
    runner, url = await listen("/v1/{path:.*}", server.serve)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        made = []
        for sdk, kind, base in ((openai, openai.AsyncOpenAI, f"{url}/v1"), (anthropic, anthropic.AsyncAnthropic, url)):
            http = sdk.DefaultAsyncHttpxClient(trust_env=False, verify=False)
            made.append(await stack.enter_async_context(kind(base_url=base, api_key="unused", http_client=http)))
        yield made


def play(agent, *actions):
    """Runs `agent(openai_client, anthropic_client)`, and returns the server and the agent's result."""
    server = Server(actions)

    async def run():
        async with clients(server) as both:
            return await agent(*both)

    return server, asyncio.run(run())


def read(path, **body):
    return Apis().at(path).read(HELLO[path] | body)
