"""Defines the agent loop that verifiers runs: chat, with the task's tools.

The upstream harness does the same in a subprocess, for which it first installs packages.
"""

import json
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

from counterturn.envs.core.protocol import Message

__all__ = ["ChatHarness"]


class ChatHarness(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    """Alternates between the model and the task's MCP tools, in this process."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        """Runs until the model calls no tool, or verifiers refuses a further turn."""
        system, prompt = self.resolve_prompt(data)
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        places = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with AsyncExitStack() as stack:
            tools, dispatch, servers = await connect_mcp({"mcpServers": places}, stack)
            session = await stack.enter_async_context(
                aiohttp.ClientSession(headers={"Authorization": f"Bearer {secret}"}, timeout=aiohttp.ClientTimeout())
            )
            while True:
                request = {"model": ctx.model, "messages": messages} | ({"tools": tools} if tools else {})
                async with session.post(f"{endpoint}/chat/completions", json=request) as reply:
                    if not reply.ok:  # verifiers knows whether that was a stop of its own.
                        return vf.ProgramResult(exit_code=1, stdout="", stderr=await reply.text())
                    messages.append(message := (await reply.json())["choices"][0]["message"])
                if not message.get("tool_calls"):
                    return vf.ProgramResult(exit_code=0, stdout="", stderr="")
                for call in message["tool_calls"]:
                    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                    known = name in dispatch
                    content = await call_mcp(servers, dispatch, name, arguments) if known else f"No tool {name}."
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
