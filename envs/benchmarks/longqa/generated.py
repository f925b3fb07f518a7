"""Generates short documents about people, with a multi-hop question for each."""

import functools
import random

from counterturn.envs.benchmarks.longqa.document import Document
from counterturn.envs.benchmarks.longqa.grading import exact
from counterturn.envs.benchmarks.longqa.question import LongQAQuestion, Route
from counterturn.envs.core.seeds import derive_seed

PEOPLE = "Ann Bob Cal Dee Eli Fay Gus Hal Ida Jon Kim Lou Max Ned Ola Pam".split()  # noqa: SIM905
CITIES = "Lima Oslo Rome Cairo Delhi Quito Paris Tokyo Accra Hanoi Perth Sofia".split()  # noqa: SIM905
MOST_HOPS = 5
"""Five hops take 15 of the 16 people, which leaves one for the distractors."""
TASKS = 20_000

Chain = list[tuple[str, str]]
"""Lists the subject and the text of each passage on the way to an answer."""


@functools.lru_cache(256)
def generate(task: int, hops: int, distractors: int) -> LongQAQuestion:
    """Returns the question and document of a task, which depend only on the arguments.

    Each hop has a near miss that leads to another city. The `distractors` are passages about other people.
    """
    rng = random.Random(derive_seed("longqa", task))
    people = rng.sample(PEOPLE, len(PEOPLE))
    cities = rng.sample(CITIES, hops + 1)

    def chain(person: str, length: int, city: str) -> Chain:
        if length == 1:
            return [(person, f"{person} lives in {city}.")]
        boss = people.pop()
        return [(person, f"{person}'s boss is {boss}."), *chain(boss, length - 1, city)]

    right = chain(people.pop(), hops, cities[0])
    chains = [right]
    for hop, (person, _) in enumerate(right[:-1]):
        friend = people.pop()
        astray = chain(friend, hops - hop - 1, cities[hop + 1])
        chains.append([*right[:hop], (person, f"{person}'s friend is {friend}."), *astray])
    chains.append([*right[:-1], (right[-1][0], f"{right[-1][0]} once visited {cities[-1]}.")])

    texts = list(dict.fromkeys(text for links in chains for _, text in links))
    texts += [f"{rng.choice(people)} once visited {rng.choice(CITIES)}." for _ in range(distractors)]
    rng.shuffle(texts)
    document = Document(texts)
    names = {text: name for name, text in document.passages.items()}
    subject = right[0][0] + "'s boss" * (hops - 1)
    return LongQAQuestion(
        text=f"Where does {subject} live?",
        document=document,
        answers=(cities[0],),
        metric=exact,
        routes=tuple(
            Route(tuple((person, names[text]) for person, text in links), city)
            for links, city in zip(chains, cities, strict=True)
        ),
        support=tuple(names[text] for _, text in right),
        opening=f"{subject} lives in",
    )
