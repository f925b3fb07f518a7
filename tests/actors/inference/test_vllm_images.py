"""Real vLLM on tiny vision-language models, beside transformers' own forward pass."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from counterturn.actors.inference.vllm.engine import CPU_ENVIRONMENT, ENVIRONMENT
from counterturn.envs import Episode
from counterturn.envs.core.images import named
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flat import flat_distributions
from support.learning import load_chat, user
from support.real_vllm import REQUEST, TOLERANCE, running
from support.vision import picture, write_seeing_model

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_vl"])
def test_images_likeliest_tokens_and_forced_replies_agree_before_and_after_an_update(
    tmp_path, monkeypatch, architecture
):
    if architecture == "qwen3_vl":
        stand_ins = Path(__file__).parents[2] / "support" / "no_torchvision"
        monkeypatch.setenv("PYTHONPATH", str(stand_ins), prepend=":")
        for name, value in (ENVIRONMENT | CPU_ENVIRONMENT | {"STAND_IN_FOR_QWEN_PROCESSOR": "1"}).items():
            monkeypatch.setenv(name, value)
        runpy.run_path(str(stand_ins / "sitecustomize.py"))
    chat = load_chat(write_seeing_model(tmp_path, architecture, head_dim=32))

    def request(*numbers):
        """Longer than a block of the prefix cache."""
        episode = Episode(prompt=[])
        messages = [user("hello") | {"images": [*map(picture, numbers)]}, user("hello world " * 80)]
        episode.prompt = named(messages, episode.images)
        prompt = chat.next_context(episode, [])
        return replace(REQUEST, prompt=prompt, images=episode.images, max_tokens=5, top_logprobs=3)

    def check(asked):
        [reply] = replica.generate(asked)
        text = replace(
            TokenSequence.of(asked.prompt, reply.ids), image_inputs=chat.image_processor.image_inputs(asked.images)
        )
        expected = flat_distributions(replica.model, text)
        assert reply.logprobs == pytest.approx(expected[range(5), reply.ids].tolist(), abs=TOLERANCE)
        assert reply.top_ids == expected.topk(asked.top_logprobs).indices.tolist()[: len(reply.top_ids)]
        return reply, expected

    with running(tmp_path, None) as replica:
        first, _ = check(request(0, 1))
        other, expected = check(request(2, 1))  # The same tokens.
        assert other.logprobs != pytest.approx(first.logprobs, abs=TOLERANCE)
        torch.testing.assert_close(torch.tensor(other.top_logprobs), expected.topk(3).values, atol=TOLERANCE, rtol=0)
        assert check(replace(request(1), top_logprobs=0, forced=[9, 8, 7, 6, 5]))[0].ids == [9, 8, 7, 6, 5]
        full = replace(REQUEST, prompt=[5] * 4091, max_tokens=5, forced=[9, 8, 7, 6, 5])  # It fills the context.
        assert replica.gap(full, *replica.generate(full)) < TOLERANCE

        sent, held = replica.run(replica.update(replica.train(), 1))
        assert sent == held
        monkeypatch.setattr(replica.engine._images._sent, "is_cached_item", lambda name: True)  # As after a drift.
        check(request(0, 3))
