"""One conversation of three turns, held through each API in the ways that agents echo a reply.

Each function takes an OpenAI and an Anthropic client, and returns the reasoning, text and calls of each reply.
"""

import functools
import json

import anthropic
import openai

PATHS = ["chat/completions", "responses", "messages"]
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}
FUNCTION = {"name": "look_up", "description": "Reverses a word.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM = "Be brief."
TURNS = 3


def user(content):
    return {"role": "user", "content": content}


async def chat(client, _, stream):
    messages = [{"role": "developer", "content": SYSTEM}, user("Cat?")]
    heard = []
    for _ in range(TURNS):
        asked = {"model": "any", "messages": messages, "tools": TOOLS}
        if stream:
            async with client.chat.completions.stream(**asked) as events:
                response = await events.get_final_completion()
        else:
            response = await client.chat.completions.create(**asked)
        reply = response.choices[0].message
        calls = {own.id: (own.function.name, json.loads(own.function.arguments)) for own in reply.tool_calls or ()}
        heard.append((getattr(reply, "reasoning_content", ""), reply.content or "", list(calls.values())))
        results = [
            {"role": "tool", "tool_call_id": key, "content": own["word"][::-1]} for key, (_, own) in calls.items()
        ]
        messages += [reply.model_dump(), *(results or [user("Go on.")])]
    return heard


async def responses(client, _, stream, echo="items"):
    """`echo` says how earlier replies are sent: as `items`, as `references` to those, or by the `previous` id."""
    tools = [{"parameters": SCHEMA, "strict": False, "type": "function"} | FUNCTION]
    asked = {"model": "any", "instructions": SYSTEM, "tools": tools, "input": [user("Cat?")]}
    heard = []
    for _ in range(TURNS):
        if stream:
            async with client.responses.stream(**asked) as events:
                response = await events.get_final_response()
        else:
            response = await client.responses.create(**asked)
        output = response.output
        calls = {own.call_id: (own.name, json.loads(own.arguments)) for own in output if own.type == "function_call"}
        reasoning = "".join(own.content[0].text for own in output if own.type == "reasoning")
        heard.append((reasoning, response.output_text, list(calls.values())))
        results = [
            {"type": "function_call_output", "call_id": key, "output": own["word"][::-1]}
            for key, (_, own) in calls.items()
        ]
        new = results or [user([{"type": "input_text", "text": "Go on."}])]
        if echo == "previous":
            asked |= {"previous_response_id": response.id, "input": new}
        else:
            echoed = output if echo == "items" else [{"type": "item_reference", "id": own.id} for own in output]
            asked["input"] = [*asked["input"], *echoed, *new]
    return heard


async def messages(_, client, stream, threaded=False):
    api = client.beta.messages if threaded else client.messages
    tools = [{"input_schema": SCHEMA, "description": FUNCTION["description"], "name": "look_up"}]
    system = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]
    history = [user("Cat?")]
    asked = {"model": "any", "max_tokens": 99, "system": system, "tools": tools, "thinking": {"type": "adaptive"}}
    asked |= {"thread": {"type": "create"}} if threaded else {}
    heard = []
    for _ in range(TURNS):
        if stream:
            async with api.stream(**asked, messages=history) as events:
                reply = await events.get_final_message()
        else:
            reply = await api.create(**asked, messages=history)
        blocks = reply.content
        uses = [own for own in blocks if own.type == "tool_use"]
        texts = ("".join(getattr(own, kind) for own in blocks if own.type == kind) for kind in ("thinking", "text"))
        heard.append((*texts, [(own.name, own.input) for own in uses]))
        results = [{"type": "tool_result", "tool_use_id": own.id, "content": own.input["word"][::-1]} for own in uses]
        history += [{"role": "assistant", "content": blocks}, user(results or "Go on.")]
        if threaded:
            asked = {key: value for key, value in asked.items() if key not in ("system", "tools")}
            asked["thread"] = {"type": "continue", "previous_message_id": reply.id}
            history = history[-1:]
    return heard


CONVERSATIONS = {
    "chat": chat,
    "responses": responses,
    "references": functools.partial(responses, echo="references"),
    "previous": functools.partial(responses, echo="previous"),
    "messages": messages,
    "thread": functools.partial(messages, threaded=True),
}


async def converse(task):
    """An entry function, which holds the conversation that its task names."""
    await CONVERSATIONS[task["name"]](openai.AsyncOpenAI(), anthropic.AsyncAnthropic(), stream=False)
    return 1
