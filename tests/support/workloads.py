"""Groups of exact sizes for the learner's benchmarks."""

import random
from dataclasses import dataclass

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.methods.infopo import InfoPO
from counterturn.envs import Episode, Group, Turn
from counterturn.learner.chat.renderer import Chat, set_context

from support.learning import user
from support.models import write_model

PROTOTYPE = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "tied": False}
PROTOTYPE |= {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 64}
PLACEHOLDER = "w2 w3 w4 w5 w6 w7"
# It adds no token but the one that ends an action, so that every length is exact. It drops reasoning, which w1 ends.
TEMPLATE = "{% for m in messages %}{{ m.content.split('w1 ')[-1] }}{{ '<end>' if m.role == 'assistant' }} {% endfor %}"


def word_tokenizer(vocabulary):
    words = Tokenizer(models.WordLevel({"<end>": 0} | {f"w{i}": i for i in range(1, vocabulary)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)


def write_random_model(folder, vocabulary=4096, **sizes):
    settings = PROTOTYPE | {"initializer_range": 0.02, "max_position_embeddings": 2**15} | sizes
    return write_model(folder, tokenizer=word_tokenizer(vocabulary), **settings)


def with_infopo():
    return CreditPipeline({"infopo": InfoPO(placeholder=PLACEHOLDER)})


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One group, of random words. Lengths are in tokens."""

    episodes: int = 8
    prompt: int = 512
    turns: int = 8
    thinking: int = 0
    """Before each action, and dropped from later contexts."""
    action: int = 32
    observation: int = 32

    def build(self, vocabulary=4096):
        chat, rng = Chat(word_tokenizer(vocabulary)), random.Random(0)

        def words(count):
            return " ".join(f"w{rng.randrange(2, vocabulary)}" for _ in range(count))

        prompt = [user(words(self.prompt))]
        group = Group(episodes=[Episode(prompt=prompt, reward=index % 2) for index in range(self.episodes)])
        for episode in group.episodes:
            episode.rerendered, tokens = bool(self.thinking), []
            for index in range(self.turns):
                context = chat.next_context(episode, tokens)
                assert len(context) == self.prompt + index * (self.action + self.observation)
                thinking = f"{words(self.thinking - 1)} w1 " if self.thinking else ""
                action = chat.encode(f"{thinking}{words(self.action - 1)}<end>")
                turn = Turn(message=chat.message(action), action=action, logprobs=[-8.3] * len(action))
                turn.observation = [user(words(self.observation))]
                set_context(turn, context, tokens)
                episode.turns.append(turn)
                tokens = context + action
        return chat, group
