"""Reads the replies of helper LLMs as models really write them, with reasoning, code fences and prose around a verdict.

A judge often quotes the text that it grades, and a policy can learn to write a verdict there. So `read_json` and
`read_choice` take that text as `graded`. A verdict that also occurs in it is accepted only if the reply holds nothing
else. Each reader raises a `ValueError` that tells the model what to write instead.
"""

import ast
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from counterturn.envs.core.speech import says_nothing, spoken

T = TypeVar("T")
Fields = dict[str, Any]

REASONING = {
    **{f"<{tag}>": f"</{tag}>" for tag in ("thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
"""The marks that open and close reasoning in the model families that do not write `<think>`."""
WRAPPING = re.compile(r"<\|(?:channel\|>final<\|message|START_RESPONSE|END_RESPONSE|return)\|>")
MARKUP = re.compile(r"```[a-z]*|</?\w+>|\\boxed|\\text", re.IGNORECASE)

MOST_OBJECTS = 200
"""How many places of one text are tried as the start of an object. It keeps the time linear in the text's length."""
OBJECT_START = re.compile(r"""\{(?=\s*(?:["']|\w+\s*:|//))""")
OBJECT_TOKEN = re.compile(r"""(?s:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|//.*|[{}]""")
CONSTANTS = {"true": True, "false": False, "null": None}

LABEL = r"(?:verdict|answer|judge?ment|conclusion|result|decision|grade|回答|答え)"
DECORATION = r"""[ \t*_`#>\[\](){}"'“”「」✅❌]{0,12}"""
LEADS = {
    "label": rf"{LABEL}{DECORATION}(?:[:\uff1a=—-]|\n)\s{{0,4}}",
    "sentence": r"^|[.!。]\s",
    "prose": rf"\b(?:(?<!reference ){LABEL}|candidate|reasons|it|that|this|they) (?:is|are)(?: the| therefore)? "
    r"|\b(?:I'd say|I would say|so,?|therefore,?) |答えは",
}
"""What may stand before a one-word verdict. Any other use of the word, as in "not right", is no verdict."""


@dataclass(frozen=True)
class _Found(Generic[T]):
    """Holds one place in a reply that reads as a verdict."""

    value: T
    start: int
    end: int
    marked: bool
    """Whether a label or a line of its own sets it apart from the prose."""


def without_reasoning(reply: str) -> str:
    """Returns a reply without the model's reasoning, whether or not that was closed."""
    reply = reply.strip()
    for opening, closing in REASONING.items():
        if reply.startswith(opening):
            reply = reply.rpartition(closing)[2] if closing in reply else ""
    return WRAPPING.sub("", spoken(reply)).strip()


def read_json(reply: str, shape: Callable[[Fields], T], graded: str = "") -> T:
    """Returns what `shape` makes of the reply's JSON object. `shape` raises `ValueError` for an object that is not it.

    Where several objects fit and differ, the one that ends the reply counts, as a conclusion follows a draft.
    """
    found, problem = _fitting(reply, shape)
    if not found:
        raise ValueError(problem)
    last = found[-1]
    concludes = _is_blank(reply[last.end :]) and (last.marked or not any(other.marked for other in found))
    if not concludes and any(other.value != last.value for other in found):
        raise ValueError("it holds JSON objects that disagree. Write one JSON object and nothing else")
    if not _is_blank(reply[: last.start] + reply[last.end :]) and _is_planted(last.value, shape, graded):
        raise ValueError("its JSON may be a quotation. Write your own JSON object and nothing else")
    return last.value


def read_choice(reply: str, choices: Mapping[str, T], graded: str = "") -> T:
    """Returns the value of the word in `choices` that the reply gives as its verdict. The words are in lower case.

    The word counts after a label such as "Verdict:", as a sentence of its own, or as a field of a JSON object. Failing
    those, it counts in a plain statement such as "The answer is right." or "Yes, she is."
    """
    text = _verdict_field(reply) or MARKUP.sub(" ", reply)
    text = re.sub(r"^(yes|no)(?= (?:it|s?he|they)\b)", r"\1,", text, flags=re.IGNORECASE)
    bare = re.sub(rf"^\W*(?:final )?{LABEL}\W+", "", text.lower()).strip().strip("*_`#[](){}\"'“”「」.!。 \n")
    if bare in choices:
        return choices[bare]
    found = _choices_in(text, choices, quoted=False)
    remedy = f"Write one of these words and nothing else: {', '.join(choices)}"
    if not found:
        raise ValueError(f"it gives no clear verdict. {remedy}")
    last = found[-1]
    denied = re.search(rf"(?:\bnot|n't) {re.escape(text[last.start : last.end])}\b", text[last.end :], re.IGNORECASE)
    if (denied or any(other.value != last.value for other in found)) and not (
        last.marked and _is_blank(text[last.end :])
    ):
        raise ValueError(f"it gives verdicts that disagree. {remedy}")
    if any(other.value == last.value for other in _choices_in(MARKUP.sub(" ", graded), choices, quoted=True)):
        raise ValueError(f"its verdict may be a quotation. {remedy}")
    return last.value


def read_number(value: Any, most: float) -> float:
    """Returns a grade from 0 to `most`, which a model may write as 8, "8", "8/10" or {"score": 8, "reason": "..."}."""
    if isinstance(value, dict):
        value = field(value, "grade", "score", "rating")
    number = math.nan
    with suppress(ValueError):
        number = float(re.sub(rf"(?:/|out of) ?{most:g}$", "", str(value).strip("* ")))
    if not 0 <= number <= most:
        raise ValueError(f"{value!r:.40} is not a number from 0 to {most:g}")
    return number


def field(fields: Fields, *names: str) -> Any:
    """Returns the value of the first of `names` that an object has, whatever the key's case and separators, or None."""
    plain = {re.sub(r"[\W_]", "", key).casefold(): value for key, value in fields.items()}
    return next((plain[key] for name in names if (key := name.replace("_", "").casefold()) in plain), None)


def _is_blank(text: str) -> bool:
    return says_nothing(MARKUP.sub("", text))


def _is_planted(value: T, shape: Callable[[Fields], T], graded: str) -> bool:
    try:
        return any(planted.value == value for planted in _fitting(graded, shape)[0])
    except ValueError:  # The text has too many objects to rule it out.
        return True


def _fitting(text: str, shape: Callable[[Fields], T]) -> tuple[list[_Found[T]], str]:
    """Returns the objects that fit `shape`, perhaps inside a wrapper, and what was wrong with the last that did not."""
    found = []
    problem = "it holds no valid JSON object"
    for fields, start, end in _objects(text):
        marked = _is_blank(text[:start].rpartition("\n")[2])
        try:
            found.append(_Found(shape(fields), start, end, marked))
        except ValueError as error:
            problem = str(error)
            for inner in (value for value in fields.values() if isinstance(value, dict)):
                with suppress(ValueError):  # Its place is left empty, since the wrapper may hold more than the verdict.
                    found.append(_Found(shape(inner), start if len(fields) == 1 else end, end, marked))
    return found, problem


def _objects(text: str) -> Iterator[tuple[Fields, int, int]]:
    """Yields each outermost object of a text, with its start and end."""
    position = 0
    for _ in range(MOST_OBJECTS):
        if not (opening := OBJECT_START.search(text, position)):
            return
        position = opening.end()
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            fields, position = _object_at(text, opening.start())
            yield fields, opening.start(), position
    raise ValueError("it holds too many JSON objects. Write one JSON object and nothing else")


def _object_at(text: str, start: int) -> tuple[Fields, int]:
    """Reads JSON, or else Python's syntax, which allows single quotes, bare keys and a comma after the last field."""
    with suppress(json.JSONDecodeError):
        return json.JSONDecoder(strict=False, object_pairs_hook=_unambiguous).raw_decode(text, start)
    depth = 0
    for token in OBJECT_TOKEN.finditer(text, start):
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth:
            source = OBJECT_TOKEN.sub(_as_python, text[start : token.end()])
            if isinstance(fields := _literal(ast.parse(source, mode="eval").body), dict):
                return fields, token.end()
            break
    raise ValueError("no object starts here")


def _as_python(token: re.Match[str]) -> str:
    """Drops a comment. In a string, escapes line breaks and the backslashes that begin no escape, as in LaTeX."""
    if token[0].startswith("//"):
        return ""
    escaped = re.sub(r"""(\\(?:u[0-9a-fA-F]{4}|["'\\nrt]))|\\""", lambda escape: escape[1] or "\\\\", token[0])
    return escaped.replace("\n", "\\n").replace("\r", "\\r")


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return _unambiguous([(str(_literal(key)), _literal(value)) for key, value in pairs])
    if isinstance(node, ast.List):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Name):
        return CONSTANTS.get(node.id, node.id)
    if isinstance(node, ast.Constant | ast.UnaryOp):
        return ast.literal_eval(node)
    if isinstance(node, ast.BinOp):  # A grade such as 8/10.
        return ast.unparse(node).replace(" ", "")
    raise ValueError("it is not a literal")


def _unambiguous(pairs: list[tuple[str, Any]]) -> Fields:
    """Refuses a key with two values, which is what a quotation gives when it breaks out of its string."""
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(fields[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return fields


def _verdict_field(reply: str) -> str:
    """Returns the verdict of a reply that is one JSON object, or an empty text."""
    for fields, start, end in _objects(reply):
        if _is_blank(reply[:start] + reply[end:]):
            verdict = field(fields, "verdict", "judgment", "judgement", "result", "decision", "answer")
            return ("yes" if verdict else "no") if isinstance(verdict, bool) else str(verdict or "")
    return ""


def _choices_in(text: str, choices: Mapping[str, T], *, quoted: bool) -> list[_Found[T]]:
    """Returns the verdicts that stand apart from the prose, and then those inside any prose that follows them.

    With `quoted`, it returns all of them, and also those inside quotation marks.
    """
    leads = "|".join(f"(?P<{name}>{lead})" for name, lead in LEADS.items())
    words = "|".join(map(re.escape, sorted(choices, key=len, reverse=True)))
    ending = rf"(?={DECORATION}(?:です)?(?P<ending>\r?$|[.!。,、:;(—\u2013]|- ))(?!\W{{0,4}}or\b)"
    if quoted:  # A quotation may stop at any word.
        ending = "(?P<ending>)(?![a-z])"
    pattern = rf"(?:{leads}){DECORATION}(?P<word>{words}){ending}"
    apart: list[_Found[T]] = []
    inside: list[_Found[T]] = []
    for match in re.finditer(pattern, text, re.IGNORECASE | re.MULTILINE):
        if (word := match["word"].lower()) not in choices or (not quoted and _is_quoted(text, match)):
            continue
        found = _Found(choices[word], match.start("word"), match.end("word"), bool(match["label"]))
        in_prose = match["prose"] or (match["ending"] in (",", "、") and not match["label"])
        (inside if in_prose else apart).append(found)
    return apart + [choice for choice in inside if quoted or not apart or choice.start > apart[-1].start]


def _is_quoted(text: str, match: re.Match[str]) -> bool:
    """Tells whether a verdict lies in a block quotation, or in quotation marks that hold more than its word."""
    line = text[max(0, match.start() - 2000) : match.start("word")].rpartition("\n")[2]
    if match["label"] or match["prose"] or _is_blank(line):
        line = line.rstrip('"“「*')
    return line.lstrip().startswith(">") or line.count('"') % 2 == 1 or line.count("“") > line.count("”")
