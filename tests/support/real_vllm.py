"""A real vLLM engine beside the same model in plain transformers."""

import asyncio
import json
import multiprocessing
import os
import sys
import uuid
from contextlib import contextmanager
from unittest import mock

import psutil
import torch
from transformers import AutoModelForCausalLM

from counterturn.actors.inference.engine import EngineOptions, GenerationRequest
from counterturn.actors.inference.vllm.engine import VllmEngine
from counterturn.actors.weight_sync.broadcast import Channel, Rendezvous

from support.models import plain_model
from support.warm import python

VOCABULARY = 450
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
}
END_TOKENS = range(0, VOCABULARY, 2)
GENERATION_CONFIG = {"repetition_penalty": 1.5, "top_k": 3, "temperature": 0.3, "eos_token_id": list(END_TOKENS)}
# The prefix cache holds whole blocks, of 128 tokens on a CPU.
PROMPT = torch.randint(VOCABULARY, (300,), generator=torch.Generator().manual_seed(0)).tolist()
REQUEST = GenerationRequest(episode="episode", prompt=PROMPT, max_tokens=24, stops=(), seed=2**63 - 1)
TOLERANCE = 1e-4
DEADLINE = 300


class Replica:
    """An engine, and the model and channel of a learner that feeds it."""

    def __init__(self, path, runner, dtype=torch.float32, **settings):
        self.runner = runner
        options = EngineOptions(path=str(path), device="cpu", dtype=dtype, max_context=4096, threads=1, **settings)
        self.options = options
        self.model = plain_model(path)
        if options.lora:
            options.lora.attach(self.model)
        self.trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.model.requires_grad_(False)
        self.run(self._start())

    async def _start(self):
        self.engine = VllmEngine(self.options)
        await self.join()
        [self.first_reply] = await self.engine.generate([REQUEST])
        self.first_gap = self.gap(REQUEST, self.first_reply)

    async def join(self):
        options = self.options
        self.rendezvous = Rendezvous(f"{options.path}/{uuid.uuid4().hex}", 1 + options.tensor_parallel, DEADLINE)
        joining = asyncio.to_thread(Channel, self.rendezvous, 0, options.transport, options.dtype)
        self.channel, _ = await asyncio.gather(joining, self.engine.join(self.rendezvous, 1))

    def run(self, coroutine):
        return self.runner.run(asyncio.wait_for(coroutine, DEADLINE))

    def generate(self, *requests):
        return self.run(self.engine.generate(requests))

    def train(self):
        for weight in self.trained.values():
            weight.add_(0.02 * torch.randn_like(weight))
        return dict(self.trained)

    def send(self, weights):
        return asyncio.to_thread(self.channel.send, manifest(weights), iter(weights.items()))

    async def update(self, weights, version):
        """Returns the checksum that was sent, and the engine's. An error stands in place of either."""
        receiving = self.engine.receive(manifest(weights), version)
        results = await asyncio.gather(self.send(weights), receiving, return_exceptions=True)
        assert self.engine._checksum.exact is not False  # Or the engine's would be that of what it received.
        return results

    async def aborted_update(self, weights, version):
        """As `update`, but the learner stops after half of the weights, and the broadcast is aborted."""

        def half():
            yield from list(weights.items())[: len(weights) // 2]
            self.rendezvous.abort()
            raise ConnectionError

        sending = asyncio.to_thread(self.channel.send, manifest(weights), half())
        return await asyncio.gather(sending, self.engine.receive(manifest(weights), version), return_exceptions=True)

    def logits(self, request, reply):
        return self.model(torch.tensor([request.prompt + reply.ids])).logits[0, len(request.prompt) - 1 : -1]

    def gap(self, request, reply):
        logits = self.logits(request, reply) / request.temperature
        if request.top_k:
            logits[logits < logits.topk(request.top_k).values[:, -1:]] = -torch.inf
        if request.top_p < 1:
            chances = logits.softmax(-1)
            likelier = (chances[:, None, :] * (chances[:, None, :] > chances[:, :, None])).sum(-1)
            logits[likelier >= request.top_p] = -torch.inf
        expected = logits.log_softmax(-1)[range(len(reply.ids)), reply.ids].tolist()
        return max(abs(ours - theirs) for ours, theirs in zip(reply.logprobs, expected, strict=True))


def manifest(weights):
    return [(name, tuple(weight.shape)) for name, weight in weights.items()]


@contextmanager
def running(path, config, kind=AutoModelForCausalLM, forked=True, **settings):
    """Without a `config`, the model is in `path` already. Unless `forked`, vLLM's processes are plain Pythons."""
    torch.manual_seed(0)
    if config:
        kind.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    (path / "generation_config.json").write_text(json.dumps(GENERATION_CONFIG | {"do_sample": True}))
    others = set(multiprocessing.active_children())
    program = os.fsencode(python(vllm=True) if forked else sys.executable)
    with mock.patch.dict(os.environ), asyncio.Runner() as runner:
        with mock.patch("multiprocessing.spawn._python_exe", program):
            replica = Replica(path, runner, **settings)
        children = [psutil.Process(child.pid) for child in set(multiprocessing.active_children()) - others]
        processes = children + [process for child in children for process in child.children(recursive=True)]
        try:
            yield replica
        finally:
            replica.run(replica.engine.close())
    assert processes
    assert not [process for process in processes if process.is_running()]
