"""Reads the tools and the output format of OpenAI's two APIs, which differ only in how deeply they nest them."""

from counterturn.envs.agent.apis.request import ANY_OBJECT, Format, ToolChoice, function_tool, text_of
from counterturn.envs.core.errors import require
from counterturn.envs.core.llm import Body


def read_tools(body: Body) -> ToolChoice:
    """Returns the tools that `tool_choice` leaves to the policy, with its demands."""
    tools = [function_tool(_function(tool)) for tool in body.get("tools") or []]
    choice = body.get("tool_choice") or "auto"
    parallel = body.get("parallel_tool_calls") is not False
    if isinstance(choice, dict):
        if choice["type"] != "allowed_tools":
            return ToolChoice(tools, required=True, name=_function(choice)["name"], parallel=parallel)
        allowed = _unnested(choice)
        names = {_function(tool)["name"] for tool in allowed["tools"]}
        tools = [tool for tool in tools if tool["function"]["name"] in names]
        choice = allowed["mode"]
    require(choice in ("auto", "none", "required"), f"tool_choice is {choice!r:.60}, and not auto, none or required.")
    return ToolChoice([] if choice == "none" else tools, required=choice == "required", parallel=parallel)


def read_format(given: Body | None) -> Format | None:
    """Returns the form that `response_format` or `text.format` demands, or None for plain text."""
    if not given or given["type"] == "text":
        return None
    if given["type"] == "json_object":
        return Format(ANY_OBJECT)
    require(given["type"] == "json_schema", f"The output format {given['type']!r:.60} is not served.")
    options = _unnested(given)
    return Format(options.get("schema") or ANY_OBJECT, text_of(options.get("description")))


def _function(tool: Body) -> Body:
    require(tool["type"] == "function", f"A tool must be a function that the agent runs, unlike {tool['type']!r:.60}.")
    return _unnested(tool)


def _unnested(given: Body) -> Body:
    """Returns the fields that Chat Completions puts under the name of the type, and Responses beside it."""
    fields: Body = given.get(given["type"], given)
    return fields
