"""Lists the numbers and the twenty questions about them. Some questions halve the candidates, and some tell little."""

from collections.abc import Callable
from math import isqrt

NUMBERS = range(1, 61)
# Each question is one word, which is one token for a tokenizer that is fitted to the game.
QUESTIONS: dict[str, Callable[[int], bool]] = {
    "even": lambda n: n % 2 == 0,
    "prime": lambda n: n > 1 and all(n % factor for factor in range(2, isqrt(n) + 1)),
    "square": lambda n: isqrt(n) ** 2 == n,
    "cube": lambda n: round(n ** (1 / 3)) ** 3 == n,
    "over_5": lambda n: n > 5,
    "over_15": lambda n: n > 15,
    "over_30": lambda n: n > 30,
    "over_45": lambda n: n > 45,
    "over_55": lambda n: n > 55,
    "multiple_of_3": lambda n: n % 3 == 0,
    "multiple_of_7": lambda n: n % 7 == 0,
    "multiple_of_11": lambda n: n % 11 == 0,
    "multiple_of_13": lambda n: n % 13 == 0,
    "multiple_of_17": lambda n: n % 17 == 0,
    "multiple_of_19": lambda n: n % 19 == 0,
    "ends_in_0": lambda n: n % 10 == 0,
    "ends_in_9": lambda n: n % 10 == 9,
    "ends_over_4": lambda n: n % 10 > 4,
    "two_digits": lambda n: n >= 10,
    "tens_odd": lambda n: n // 10 % 2 == 1,
}
TRUE_OF = {question: frozenset(filter(holds, NUMBERS)) for question, holds in QUESTIONS.items()}
"""The numbers for which each question's answer is yes."""
DISTINCT = sorted({tuple(n in numbers for numbers in TRUE_OF.values()): n for n in NUMBERS}.values())
"""The numbers that the game uses. Of those that no question tells apart, only the largest is among them."""
