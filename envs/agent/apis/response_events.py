"""Writes a finished response of OpenAI's Responses as the events of its stream."""

from collections.abc import Iterator

from counterturn.envs.core.llm import Body

Event = tuple[str, Body]
"""An event's type, without `response.`, and its fields."""


def events_of(response: Body) -> Iterator[Body]:
    """Yields the events from which a client builds the response. Each text comes in one delta."""
    for number, (kind, fields) in enumerate(_events(response)):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _events(response: Body) -> Iterator[Event]:
    begun: Body = dict(response, status="in_progress", output=[], usage=None, incomplete_details=None)
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        emptied = {key: type(item[key])() for key in ("summary", "content", "arguments") if key in item}
        yield "output_item.added", {"output_index": index, "item": item | emptied | {"status": "in_progress"}}
        for kind, fields in _filling(item):
            yield kind, {"output_index": index, "item_id": item["id"], **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _filling(item: Body) -> Iterator[Event]:
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {"arguments": item["arguments"], "name": item["name"]}
    for index, part in enumerate(item.get("summary", ())):
        yield from _part("reasoning_summary_part", "reasoning_summary_text", part, {"summary_index": index})
    for index, part in enumerate(item.get("content", ())):
        yield from _part("content_part", part["type"], part, {"content_index": index})


def _part(name: str, text_name: str, part: Body, place: Body) -> Iterator[Event]:
    logprobs = {key: part[key] for key in ("logprobs",) if key in part}
    yield f"{name}.added", place | {"part": part | {"text": ""}}
    yield f"{text_name}.delta", place | logprobs | {"delta": part["text"]}
    yield f"{text_name}.done", place | logprobs | {"text": part["text"]}
    yield f"{name}.done", place | {"part": part}
