"""Reads the files of RULER, LongBench v1 and v2, and LooGLE, which are told apart by their fields."""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from counterturn.envs.benchmarks.longqa import grading
from counterturn.envs.benchmarks.longqa.document import SENTENCE_END, Document, cut, supports
from counterturn.envs.benchmarks.longqa.question import LongQAQuestion, Metric, Route
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.files import Record
from counterturn.envs.data.records import DataSet
from counterturn.envs.toolkit.bm25 import terms

RULER_QUESTION = re.compile(r"(?<=Question: )|(?=What (?:is|are all) the special magic)")
RULER_AFTERWORD = re.compile(r"Answer:|The special magic|<\||\[/INST\]|\n")
"""Matches what ends a question: the opening of the answer, a chat template's special token, or a line break."""
LOOGLE_OPTION = re.compile(r"^\s?(\d)\.", re.MULTILINE)
NOT_SCORED_BY_F1 = re.compile(
    r"dureader|gov_report|qmsum|multi_news|vcsum|trec|samsum|lsht|passage_(count|retrieval)|lcc|repobench-p"
)


@dataclass(frozen=True)
class Item:
    """Holds one question as a file gives it, before its document is cut into passages."""

    question: str
    document: str
    answers: tuple[str, ...]
    metric: Metric
    quotes: tuple[str, ...] = ()
    """Quotes the evidence, in words that may differ a little from the document's."""
    choices: dict[str, str] = field(default_factory=dict)


class Benchmark:
    """Holds a data set's items, and each item's split and document hash.

    `question(task, passage_size)` builds a task from its item on demand, and caches it.
    """

    def __init__(self, items: list[Item], splits: list[str]) -> None:
        self.items = items
        self.splits = splits
        identities = {text: derive_seed(" ".join(text.split())) for text in {item.document for item in items}}
        self.documents = [identities[item.document] for item in items]
        self.question = functools.lru_cache(256)(self._question)

    def _question(self, task: int, passage_size: int) -> LongQAQuestion:
        item = self.items[task]
        document = _document(item.document, passage_size)
        sentences = (sentence.strip() for quote in item.quotes for sentence in SENTENCE_END.split(quote))
        support = dict.fromkeys(
            name
            for sentence in sentences
            for name in document.search(sentence, 1)
            if supports([document.passages[name]], sentence)
        )
        hops = [(item.question, name) for name in support or document.search(item.question, 1)]
        answer = ", ".join(item.answers) if item.metric is grading.all_substrings else item.answers[0]
        return LongQAQuestion(
            text=item.question,
            document=document,
            answers=item.answers,
            metric=item.metric,
            routes=(Route(tuple((" ".join(query.split()), name) for query, name in hops), " ".join(answer.split())),),
            support=tuple(support),
            choices=item.choices,
        )


@functools.lru_cache(64)
def _document(text: str, passage_size: int) -> Document:
    return Document(cut(text, passage_size))


@shared
def open_benchmark(path: Path) -> Benchmark:
    """Reads a file or a data set's folder once for all instances in a process."""
    data = DataSet(path, default_format=".jsonl")
    by_record = [_items(record, where) for where, record in data]
    require(any(by_record), f"{path} holds no question.")
    splits = [split for split, items in zip(data.splits, by_record, strict=True) for _ in items]
    return Benchmark([item for items in by_record for item in items], splits)


def _items(record: Record, where: str) -> list[Item]:
    readers = {"outputs": _ruler, "answers": _longbench, "choice_A": _longbench_v2, "qa_pairs": _loogle}
    for key, reader in readers.items():
        if key in record:
            return list(reader(record, where))
    raise InputError(
        f"{where} has none of the fields outputs (RULER), answers (LongBench), choice_A (LongBench v2) and "
        "qa_pairs (LooGLE)."
    )


def _ruler(record: Record, where: str) -> Iterator[Item]:
    text = _text(record, "input", where)
    answers = _texts(record, "outputs", where)
    start = max((match.start() for match in RULER_QUESTION.finditer(text)), default=0)
    question = RULER_AFTERWORD.split(text[start:])[0].strip()
    document = text[:start].removesuffix("Question: ")
    require(terms(question) and document.strip(), f"{where}: input is not a document followed by a question of RULER.")
    alternatives = "based on the given documents" in document[:1000]
    needles = not alternatives and ("special magic" in question or "variables" in question)
    quotes = [
        sentence for sentence in SENTENCE_END.split(document) if needles and any(gold in sentence for gold in answers)
    ]
    yield Item(
        question, document, answers, grading.any_substring if alternatives else grading.all_substrings, (*quotes,)
    )


def _longbench(record: Record, where: str) -> Iterator[Item]:
    task = str(record.get("dataset"))
    require(
        not NOT_SCORED_BY_F1.match(task), f"{where} is of LongBench's task {task}. Only those scored by F1 are read."
    )
    metric = grading.character_f1 if record.get("language") == "zh" else grading.word_f1
    yield Item(_text(record, "input", where), _text(record, "context", where), _texts(record, "answers", where), metric)


def _longbench_v2(record: Record, where: str) -> Iterator[Item]:
    choices = {label: _text(record, f"choice_{label}", where) for label in "ABCD"}
    answer = _text(record, "answer", where).upper()
    require(answer in choices, f"{where}: answer must be A, B, C or D.")
    question = _text(record, "question", where)
    document = _text(record, "context", where)
    yield Item(question, document, (answer,), grading.choice, choices=choices)


def _loogle(record: Record, where: str) -> Iterator[Item]:
    document = _text(record, "input", where)
    pairs = record["qa_pairs"]
    wrong = f"{where}: qa_pairs is not a list of questions. LooGLE's summaries and clozes are not read."
    try:
        pairs = ast.literal_eval(pairs.strip()) if isinstance(pairs, str) else pairs
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(wrong) from error
    require(isinstance(pairs, list) and all(isinstance(pair, dict) for pair in pairs), wrong)
    for number, pair in enumerate(pairs, 1):
        here = f"{where}, question {number}"
        evidence = pair.get("S")
        quotes = [quote for quote in (evidence if isinstance(evidence, list) else [evidence]) if isinstance(quote, str)]
        question = _text(pair, "Q", here)
        answer = _text(pair, "A", here)
        quotes = [" ".join(quote.split()) for quote in quotes]
        yield Item(question, document, (answer,), _loogle_metric(question, answer), tuple(quotes))


def _loogle_metric(question: str, answer: str) -> Metric:
    """Chooses a question's metric. Some questions list numbered options, to choose from or to put in order."""
    options = LOOGLE_OPTION.findall(question)
    numbers = grading.NUMBER.findall(answer)
    if answer in options:
        return grading.choice
    return grading.order if len(numbers) > 1 and terms(answer) == numbers and options else grading.word_f1


def _text(record: Record, key: str, where: str) -> str:
    value = record.get(key)
    require(type(value) in (str, int, float) and str(value).strip(), f"{where} needs a text in {key}.")
    return str(value).strip()


def _texts(record: Record, key: str, where: str) -> tuple[str, ...]:
    values = record[key] if isinstance(record[key], list) else [record[key]]
    return tuple(_text({key: value}, key, where) for value in values or [None])
