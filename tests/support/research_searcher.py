"""A scripted searcher for HotpotQA, and how often the evidence that ICA keeps of its episodes is gold."""

import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np

from counterturn.credit.core.records import Scored
from counterturn.credit.methods.ica import ICA
from counterturn.envs.core.episode import Episode, Group, Turn

NAME = re.compile(r"[A-Z]\w+(?: [A-Z]\w+)+")


def next_action(question, observations, fetched, draw):
    """Searches and reads in turn. It is given nothing but the question and what the tools have shown."""
    if len(observations) % 2:
        unread = [url for url in re.findall(r"\((http://\S+)\)", observations[-1]) if url not in fetched]
        if unread:
            fetched.append(draw.choice(unread))
            return f"fetch[{fetched[-1]}]"
    names = NAME.findall(observations[-1]) if observations else []
    if names and draw.random() < 0.5:
        return f"search[{draw.choice(names)}]"
    return f"search[{' '.join(word for word in question.split() if draw.random() < 0.5) or question}]"


def answer(record, observations):
    """A perfect reader: it knows the answer if every supporting sentence was on a page that it read."""
    read = " ".join(" ".join(text.split()) for text in observations if text.startswith("Page: "))
    sentences = dict(zip(record["context"]["title"], record["context"]["sentences"], strict=True))
    facts = zip(record["supporting_facts"]["title"], record["supporting_facts"]["sent_id"], strict=True)
    knows = all(" ".join(sentences[title][number].split()) in read for title, number in facts)
    return f"Answer: {record['answer'] if knows else 'I do not know'}"


def play(environment, task, record, draw):
    episode, observations, fetched = Episode(prompt=environment.reset(task, 0).messages), [], []
    for number in range(environment.budget + 1):
        searching = number < environment.budget
        text = (
            next_action(record["question"], observations, fetched, draw) if searching else answer(record, observations)
        )
        step = environment.step(message := {"role": "assistant", "content": text})
        observations += [own["content"] for own in step.observation]
        episode.turns.append(Turn(message=message, observation=step.observation, reward=step.reward, info=step.info))
    episode.reward, episode.success = step.reward, step.success
    return episode


def play_groups(environment, records, seed):
    draw = random.Random(seed)
    return [[play(environment, task, record, draw) for _ in range(8)] for task, record in enumerate(records)]


def dealt_out(groups):
    """The same episodes, with each group's outcomes shuffled among them."""
    draw = random.Random(0)
    for episodes in groups:
        pairs = zip(episodes, draw.sample(episodes, len(episodes)), strict=True)
        yield [replace(own, success=other.success, reward=other.reward) for own, other in pairs]


def gold_counts(groups):
    """Each group's distinct units, by (tool, "acquired" or "kept", whether it is or lists a gold paragraph)."""
    counts = Counter()
    for episodes in groups:
        gold = {unit.partition(":")[2] for unit in episodes[0].turns[-1].info["support"]}
        scored = Scored(group=Group(episodes=episodes), rewards=np.array([episode.reward for episode in episodes]))
        units = {own["id"]: own for turn in ICA(keep=0.1).credit(scored).details["evidence"] for own in turn or ()}
        for name, unit in units.items():
            for stage in ("acquired", "kept")[: 1 + unit["kept"]]:
                counts[unit["tool"], stage, name.partition(":")[2] in gold] += 1
    return counts


def share(counts, stage, tools=("search", "read")):
    gold, other = (sum(counts[tool, stage, kind] for tool in tools) for kind in (True, False))
    return gold / (gold + other)
