"""Agents as a user would write them, against the official client. The client's base_url is on loopback."""

import asyncio
import json
import sys

import openai

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}]


def user(text):
    return {"role": "user", "content": text}


async def say(client, messages, **more):
    assert client.base_url.host == "127.0.0.1"
    return (await client.chat.completions.create(model="any", messages=messages, **more)).choices[0].message


def answers(reply):
    """Those of the tool, or else the user's."""
    words = [(call.id, json.loads(call.function.arguments)["word"]) for call in reply.tool_calls or ()]
    return [{"role": "tool", "tool_call_id": call, "content": word[::-1]} for call, word in words] or [user("Go on.")]


async def looks_up(task, client):
    """Drops its first exchange after the second reply, and earns the number of its tool calls."""
    messages, calls = [user(task["question"])], 0
    for turn in range(4):
        reply = await say(client, messages, tools=TOOLS)
        if turn == 1:
            messages = [user(f"{task['question']} Still.")]
        messages += [reply, *answers(reply)]
        calls += len(reply.tool_calls or ())
    return calls


async def streams(task, client):
    messages = [{"role": "developer", "content": [{"type": "text", "text": own} for own in ("Be ", "brief.")]}]
    messages.append(user(task["question"]))
    while True:
        async with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
            reply = (await stream.get_final_completion()).choices[0].message
        if not reply.tool_calls:
            return {"reward": 0.25, "success": reply.content == "Done."}
        messages += [reply.model_dump(), *answers(reply)]


async def summarises(task, client):
    messages = [user(task["question"])]
    messages += [reply := await say(client, messages, tools=TOOLS), *answers(reply)]
    summary = await say(client, [*messages, user("Sum up.")])
    messages = [user(task["question"]), user(f"So far: {summary.content}")]
    messages += [reply := await say(client, messages, tools=TOOLS), *answers(reply)]
    await say(client, messages, tools=TOOLS)
    return 1


async def asks_three_at_once(task, client):
    replies = await asyncio.gather(*(say(client, [user(own)]) for own in "abc"))
    await say(client, [user(" ".join(own.content for own in replies))])
    return 1


async def stops_at_a_word(task, client):
    reply = await say(client, [user("Hello")], stop="Result:")
    await say(client, [user("Hello"), reply, user("Result: 4")])
    return 1


async def parses(task, client):
    return json.loads((await say(client, [user("A number?")])).content)


async def exits(task, client):
    await say(client, [user("Hello")])
    sys.exit(3)


async def hides_a_refusal(task, client):
    await say(client, [user("Hello")])
    try:
        await say(client, **{"messages": [user("Hello")]} | task["request"])
    except openai.BadRequestError:
        return 0


async def never_calls(task, client):
    return 1


async def endless(task, client):
    messages = [user("Hello")]
    while True:
        try:
            messages += [await say(client, messages), user("Go on.")]
        except openai.BadRequestError as error:
            if task["then"] == "raises":
                raise
            if task["then"] == "wraps":
                raise RuntimeError("The model failed.") from error
            if task["then"] != "retries":
                break
    return {"scores": 0.5}[task["then"]]


def say_all(task, client, more):
    return 1
