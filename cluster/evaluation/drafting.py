"""Uses an LLM to turn a user's transcripts into scenarios for the support environment."""

import asyncio
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, TextIO

from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.protocol import ChatRequest
from counterturn.actors.llm.roles import RoleGroup
from counterturn.cluster.config.llm_section import engine_options, require_models
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.placement import choose_device
from counterturn.cluster.rollout.failure_policy import report_causes
from counterturn.envs.core.errors import HelperError, InputError, require
from counterturn.envs.core.protocol import missing_role
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.data.transcripts import Transcript, read_transcripts
from counterturn.envs.support.customer import drafting_request

ROLE = "llm.user"
MOST_AT_ONCE = 16
"""The most LLM calls in flight, which is also the most by which a budget can be overrun."""


def draft_scenarios(recipe: Recipe, source: Path, out: Path) -> dict[str, Any]:
    """Writes a scenario for each distinct transcript in `source` to the JSONL file `out`, and returns the counts.

    Each scenario is written as soon as it and those before it have arrived, since it has been paid for.
    """
    require(ROLE in recipe.roles, missing_role("user"))
    require(out.suffix == ".jsonl", f"--out {out} must end in .jsonl.")
    require(not os.path.lexists(out), f"{out} exists, so nothing was written. Choose another --out.")
    transcripts = read_transcripts(source, scored=False, for_policy=False)
    distinct: dict[str, Transcript] = {}  # Two drafts of one conversation could fall on both sides of the holdout.
    for transcript in transcripts:
        messages = transcript.episode.messages()
        require(any(message["role"] == "user" for message in messages), f"{transcript.where} has no message of a user.")
        distinct.setdefault(json.dumps(drafting_request(messages)), transcript)
    require_models({ROLE: recipe.roles[ROLE]}, on_cluster=False)
    try:
        file = out.open("x", encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    try:
        with file:
            causes, tokens = asyncio.run(_draft(recipe, list(distinct.values()), file))
    finally:
        if not out.stat().st_size:
            out.unlink()
    report_causes("drafts", causes, len(distinct), recipe.rollout.max_failed_share)
    counts = {"scenarios": len(distinct) - causes.total(), "repeats": len(transcripts) - len(distinct)}
    return counts | {"failed": causes.total(), "tokens": tokens, "out": str(out)}


async def _draft(recipe: Recipe, transcripts: list[Transcript], file: TextIO) -> tuple[Counter[str], int]:
    """Drafts and writes the scenarios, and returns the failures by cause and the tokens spent."""
    role = recipe.roles[ROLE]
    server = LLMServer()
    causes = Counter[str]()
    group = RoleGroup({ROLE: role})
    slots = asyncio.Semaphore(min(role.concurrency, MOST_AT_ONCE))
    device = choose_device(recipe, ROLE) if group.common.device == "auto" else group.common.device
    await server.start(group, engine_options(group, device, os.cpu_count() or 1))

    async def scenario(number: int, transcript: Transcript) -> dict[str, str]:
        messages = transcript.episode.messages()
        request = drafting_request(messages)
        seed = derive_seed("draft", recipe.seed, number)
        async with slots:
            if role.budget and server.work[ROLE] >= role.budget:
                raise HelperError(f"{ROLE}.budget={role.budget} has been reached.")
            reply = await server.complete(ChatRequest(role=ROLE, request=request, episode=str(number), seed=seed))
        if reply.finish_reason == "length":
            raise HelperError(f"The draft was cut short. Raise {ROLE}.max_tokens.")
        opening = next(message["content"] for message in messages if message["role"] == "user")
        return {"customer": reply.message["content"], "opening": opening, "source": transcript.where}

    calls = [asyncio.create_task(scenario(number, transcript)) for number, transcript in enumerate(transcripts)]
    try:
        for call in calls:
            try:
                print(json.dumps(await call, ensure_ascii=False), file=file, flush=True)
            except HelperError as error:
                causes[str(error)] += 1
    finally:
        for call in calls:
            call.cancel()
        await server.close()
    return causes, server.work[ROLE]
