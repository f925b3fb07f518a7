import pytest
import torch

from counterturn.envs.core.episode import Episode, Turn
from counterturn.learner.training.sft import sft_backward
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flat import flat_logprobs
from support.learning import make_learner
from support.models import plain_model


@pytest.mark.parametrize("weights", [(0, 1, 1), (1, 0, 1), (1, 0, 0)], ids=str)
@pytest.mark.parametrize("kept", [(0, 4, 8), (0, 2, 1)], ids=["appended", "rendered again"])
def test_a_turn_of_weight_zero_is_context_and_is_not_scored(tiny, weights, kept):
    turns = [
        Turn(
            message={"role": "assistant", "content": "", "weight": weight},
            kept=length,
            suffix=[5, 6 + n],
            action=[70 + n, 9],
        )
        for n, (weight, length) in enumerate(zip(weights, kept, strict=True))
    ]
    episode, learner, model = Episode(prompt=[], turns=turns), make_learner(tiny), plain_model(tiny)
    texts = [TokenSequence.of(context, turn.action) for context, turn in zip(episode.contexts(), turns, strict=True)]
    trained = torch.cat([flat_logprobs(model, text) for text, weight in zip(texts, weights, strict=True) if weight])
    assert sft_backward(learner.policy, learner.chat, [episode], 1000) == pytest.approx(
        -trained.mean().item(), abs=1e-5
    )
