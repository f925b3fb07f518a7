"""Tests the benchmarks' files and metrics on real samples, and on small records for the forms that those lack."""

import json
import re
from pathlib import Path

import pytest

from counterturn.envs.benchmarks.longqa import grading
from counterturn.envs.benchmarks.longqa.game import LongQA
from counterturn.envs.core.errors import InputError

DATA = Path(__file__).parents[5] / "shared" / "data"
RULER = "ruler/niah_multikey_3_4096_first20.jsonl"
CHINESE = "longbench/multifieldqa_zh_first10.jsonl"
LONG, SHORT = "loogle/longdep_qa.jsonl", "loogle/shortdep_qa.jsonl"
CHOICE = {"question": "Who rang?", "context": "The cook rang. Nobody came.", "answer": "B"} | {
    f"choice_{label}": text for label, text in zip("ABCD", ("A maid", "The cook", "A guest", "A cat"), strict=True)
}
PLAIN = {"input": "Who rang?", "context": "The cook rang.", "answers": ["the cook"]}


def real(name, **keys):
    if not (DATA / name).exists():
        pytest.skip(f"The real file is not at {DATA / name}")
    return LongQA(data=DATA / name, **keys)


def written(folder, text):
    path = folder / "questions.jsonl"
    path.write_bytes((text if isinstance(text, str) else json.dumps(text)).encode())
    return LongQA(data=path)


def play(game, task, *actions):
    question = game.reset(task, 0).messages[-1]["content"]
    return question, [game.step({"role": "assistant", "content": text}) for text in actions]


@pytest.mark.parametrize(("name", "count"), [(RULER, 20), (CHINESE, 10), (LONG, 43), (SHORT, 80)])
def test_each_real_question_pays_its_gold_answer_and_not_an_empty_one(name, count):
    game = real(name)
    assert game.task_count() == count
    for task in range(count):
        assert play(game, task, "FINAL")[1][0].reward == 0
        assert play(game, task, game.gold_answer())[1][0].success


def test_a_needle_is_found_by_its_key_and_is_the_gold_evidence():
    game = real(RULER)
    for task, line in enumerate((DATA / RULER).read_text().splitlines()):
        (gold,), question = json.loads(line)["outputs"], play(game, task)[0]
        assert question.startswith("What is") and question.endswith("?")
        name = play(game, task, f"SEARCH {question.split()[7]}")[1][0].info["evidence"][0].removeprefix("hit:")
        _, (read, final) = play(game, task, f"READ {name}", f"FINAL It is {gold.upper()} | {name}")
        assert gold in read.observation[0]["content"] and final.success and final.info["support"] == [name]


def test_chinese_is_searched_and_scored_by_character():
    game = real(CHINESE)
    _, (search,) = play(game, 0, f"SEARCH {play(game, 0)[0]}")
    _, (*reads, final) = play(game, 0, *(f"READ {hit}" for hit in search.info["evidence"]), "FINAL 厦门")
    assert any("厦门大学" in read.observation[0]["content"] for read in reads)
    assert final.reward == pytest.approx(2 / 3) and not final.success and "support" not in final.info
    assert play(real(CHINESE, success_score=0.5), 0, "FINAL 厦门")[1][0].success


def test_loogles_quotes_become_gold_passages():
    game = real(SHORT)
    supports = [play(game, task, "FINAL x")[1][0].info.get("support") for task in range(80)]
    assert sum(map(bool, supports)) >= 76
    assert "born in Jerez" in play(game, 0, f"READ {supports[0][0]}")[1][0].observation[0]["content"]


def test_loogles_numbered_options_are_chosen_or_put_in_order():
    game = real(LONG)
    assert [play(game, 0, f"FINAL {text}")[1][0].reward for text in ("3. five", "1 2 3 4", "2")] == [1, 0, 0]
    assert [play(game, 4, f"FINAL {text}")[1][0].reward for text in ("2, 1, 3", "2 > 1 > 3", "1, 2, 3")] == [1, 1, 0]
    assert [play(game, 8, f"FINAL {text}")[1][0].reward for text in ("3 5 1 4 2", "1 2 3 4 5")] == [1, 0]


def test_a_document_is_held_out_whole_and_in_every_file():
    for share in (0.2, 0.4, 0.6, 0.8):
        short, long = real(SHORT, holdout=share), real(LONG, holdout=share)
        held = set(short.tasks("test"))
        assert sorted([*held, *short.tasks("train")]) == list(range(80))
        for start, end in ((0, 11), (11, 23), (23, 39), (39, 64), (64, 80)):
            assert len({task in held for task in range(start, end)}) == 1
        assert (0 in held) == (0 in long.tasks("test"))  # Both begin with the same article.
    assert 0 < len(real(SHORT, holdout=0.5).tasks("test")) < 80


def test_a_choice_is_one_label_and_is_checked_by_its_text(tmp_path):
    game = written(tmp_path, "\ufeff" + json.dumps([CHOICE], indent=1).replace("\n", "\r\n"))
    question, (_, final) = play(game, 0, "READ P1", "FINAL (b) | P1")
    assert question.splitlines()[:3] == ["Who rang?", "A. A maid", "B. The cook"]
    assert final.success and final.info["claim"].endswith("is The cook.")
    assert final.info["costs"]["unsupported_claim"] == 0
    answers = ("B. The cook", "A", "A B C D", "B, C", "Because")
    assert [play(game, 0, f"FINAL {text}")[1][0].reward for text in answers] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("opening", "reward"), [("Track these.", 0.5), ("Answer the question based on the given documents.", 1)]
)
def test_ruler_wants_every_string_except_in_its_qa_tasks(tmp_path, opening, reward):
    text = f"{opening}\nQuestion: An example? Answer: no\nX is 1. Y is 1.\nQuestion: Which are 1? Answer: They are"
    question, (final,) = play(written(tmp_path, {"input": text, "outputs": ["X", "Y"]}), 0, "FINAL x")
    assert (question, final.reward) == ("Which are 1?", reward)


NEEDLE = "The special magic number for tall-ox is 333. What is the special magic number for tall-ox in list 7?"
OLDER = "Answer the question based on the given documents.\nAnn is 9.\nQuestion: Is Ann or Bob older? Answer:"


@pytest.mark.parametrize(
    ("record", "answer", "reward", "published"),
    [
        ({"input": NEEDLE, "outputs": ["333"]}, "111 222 333 444", 0, 1),
        ({"input": NEEDLE, "outputs": ["333"]}, "111222333444", 0, 1),
        ({"input": NEEDLE, "outputs": ["333"]}, "111,222,333,444", 0, 1),
        ({"input": NEEDLE, "outputs": ["333"]}, "I found 333 in P1 for list 7.", 1, 1),
        ({"input": NEEDLE, "outputs": ["333", "444"]}, "333,444", 1, 1),
        ({"input": NEEDLE, "outputs": ["333", "444"]}, "1. 333 2. 444", 1, 1),
        ({"input": NEEDLE, "outputs": ["333"]}, "1. 333 2. 444", 0, 1),
        ({"input": NEEDLE, "outputs": ["2"]}, "1. 2. 3. Done", 0, 1),
        ({"input": NEEDLE, "outputs": ["333", "444"]}, "111 and 333", 0.5, 0.5),
        ({"input": NEEDLE, "outputs": ["333", "444"]}, "111, 333, 444", 0, 1),
        ({"input": NEEDLE, "outputs": ["fig", "yam"]}, "They are 1. fig 2. yam", 1, 1),
        ({"input": NEEDLE, "outputs": ["fig", "yam"]}, "fig nut yam", 0, 1),
        ({"input": OLDER, "outputs": ["Ann", "Miss Ann"]}, "It is Miss Ann.", 1, 1),
        ({"input": OLDER, "outputs": ["Ann", "Miss Ann"]}, "Ann Bob", 0, 1),
        ({"input": OLDER, "outputs": ["Ann"]}, "Ann is older.", 1, 1),
        (PLAIN, "cook maid guest cat", 0.25, 0.4),
        (CHOICE, "B. The cook, C. A guest", 0, 1),
        (CHOICE, "(B) or (C)", 0, 1),
        (CHOICE, "B. Both A and C", 1, 1),
    ],
)
def test_listing_candidates_earns_nothing_over_a_guess(tmp_path, record, answer, reward, published):
    game = written(tmp_path, record)
    (final,) = play(game, 0, f"FINAL {answer}")[1]
    assert (final.reward, final.success) == (reward, reward == 1)
    assert final.metrics["benchmark_score"] == published
    assert play(LongQA(data=game.data, allow_lists=True), 0, f"FINAL {answer}")[1][0].reward == published


def test_all_the_values_of_a_real_haystack_earn_nothing():
    game = real(RULER)
    for task, line in enumerate((DATA / RULER).read_text().splitlines()):
        (final,) = play(game, task, f"FINAL {' '.join(re.findall(r'is: ([0-9a-f-]+)', line))}")[1]
        assert (final.reward, final.metrics["benchmark_score"]) == (0, 1)


def test_f1_takes_the_best_gold_answer_without_articles_and_punctuation():
    assert grading.word_f1("The old, old mill!", ["a barn", "an old mill"]) == pytest.approx(0.8)
    assert grading.word_f1("the", ["a"]) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "no question"),
        ("[1]", "item 1 is not a JSON object"),
        ({"question": "Who?"}, "line 1 has none of the fields"),
        (PLAIN | {"answers": []}, "needs a text in answers"),
        (PLAIN | {"context": None}, "needs a text in context"),
        (PLAIN | {"dataset": "trec_e"}, "task trec_e"),
        (CHOICE | {"answer": "E"}, "A, B, C or D"),
        ({"input": "No question here.", "outputs": ["x"]}, "question of RULER"),
        ({"input": "Text.", "qa_pairs": "none"}, "not a list of questions"),
        ({"input": "Text.", "qa_pairs": "[dict(Q='Who?', A='Me')]"}, "not a list of questions"),
        ({"input": "Text.", "qa_pairs": "[{'Q': 'Who?'}]"}, "question 1 needs a text in A"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        written(tmp_path, content)
