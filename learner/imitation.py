"""Supervised steps on the actions of given episodes."""

from collections.abc import Sequence

from counterturn.envs.episode import Episode
from counterturn.learner.chat import Chat
from counterturn.learner.passes import Trunk
from counterturn.learner.policy import Policy
from counterturn.learner.texts import action_texts, with_pictures
from counterturn.learner.tree import split


def imitate(policy: Policy, chat: Chat, episodes: Sequence[Episode], budget: int) -> float:
    """Adds the gradient of the mean cross-entropy of the action tokens, and returns that mean."""
    texts = with_pictures(action_texts(map(chat.marked, episodes)), episodes, chat)
    tokens = sum(len(text.scored) for text in texts)
    total = 0.0
    for subtree in split(texts, budget):
        loss = -policy(Trunk([texts[index] for index in subtree])).logprobs.sum() / tokens
        loss.backward()
        total += loss.item()
    return total
