"""Tests Akinator's LLM oracle, its Japanese, and the detection of language drift."""

import itertools
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from counterturn.envs.benchmarks.akinator.drift import has_drifted
from counterturn.envs.benchmarks.akinator.game import Akinator
from counterturn.envs.core.errors import HelperError
from counterturn.envs.core.llm import LLMChannel
from counterturn.envs.core.protocol import LLM_CHANNEL

COLUMNS = ("sex", "age", "occupation", "prefecture")


@dataclass
class Script(LLMChannel):
    """Stands in for the LLM oracle, with scripted replies."""

    replies: list = field(default_factory=list)
    asked: list = field(default_factory=list)

    def complete(self, role, request):
        self.asked.append(request["messages"])
        return {"choices": [{"message": {"content": self.replies.pop(0)}}]}


@pytest.fixture(scope="module")
def personas(tmp_path_factory):
    """Writes personas in shards, as the Hub keeps them. Task 0 is a woman of 72 in Tokyo."""
    folder = tmp_path_factory.mktemp("personas")
    (folder / "data").mkdir()
    for shard, sex in enumerate("女男"):
        rows = itertools.product([sex], (72, 30), ("介護福祉業 中堅", "農業 大手"), ("東京都", "京都府"))
        table = pa.Table.from_pylist([dict(zip(COLUMNS, row, strict=True)) | {"persona": "長い文章"} for row in rows])
        pq.write_table(table, folder / "data" / f"train-{shard}.parquet")
    return folder


def game(personas, *replies, **keys):
    game = Akinator(data=personas, columns=COLUMNS, candidates=16, holdout=0, **keys)  # All rows are shown.
    script = Script("", ["oracle"], [*replies])
    setattr(game, LLM_CHANNEL, script)
    table = game.reset(0, 0).messages[1]["content"]
    target = next(line for line in table.splitlines() if line.endswith("女 | 72 | 介護福祉業 中堅 | 東京都")).split()[0]
    return (lambda text: game.step({"role": "assistant", "content": text})), script, target


@pytest.mark.parametrize(
    ("question", "reply"),
    [
        ("性別は女ですか？", "はい。"),
        ("<think>年齢は30ですか？</think>では、その人の年齢は７２歳以上ですか？", "はい。"),
        ("ageは72未満ですか", "いいえ。"),
        ("都道府県は「京都府」ですか？", "いいえ。"),
        ("職業は介護福祉業 中堅でしょうか？", "はい。"),
        ("Is age over 40?", "はい。"),
        ("職業は肉体労働ですか？", "不明です。"),
    ],
)
def test_the_exact_oracle_reads_japanese(personas, question, reply):
    step = game(personas, language="ja")[0](question)
    assert step.observation[0]["content"] == reply and step.info["bits"] == (reply != "不明です。")


@pytest.mark.parametrize("form", ["答え：{}です。", "私の回答: 「{}」", "Answer: {}"])
def test_a_guess_may_be_japanese(personas, form):
    say, _, target = game(personas, language="ja")
    assert say(form.format(target)).success
    assert not game(personas, language="ja")[0](form.format(f"{target}0")).success


def test_the_llm_sees_one_row_and_one_question_and_the_policy_only_its_verdict(personas):
    say, script, target = game(personas, "Yes, she is 72.", "**No**, not a yes.", "Yes.", oracle="llm")
    first = say("<think>Is it P1?</think>Let me see.\nIs age over 40? I wonder.")
    assert (first.observation[0]["content"], first.info["bits"], first.metrics["oracle_right"]) == ("Yes.", 1, 1)
    assert set(first.info) == {"bits", "state"}
    system, question = (message["content"] for message in script.asked[0])
    assert question == "Is age over 40?" and "東京都" in system and "農業" not in system and target not in system
    meaning, later = say("Is it a manual job?"), say("Is sex 男?")
    assert (meaning.observation[0]["content"], set(meaning.info)) == ("No.", {"state"})
    assert (set(later.info), later.metrics["oracle_right"]) == ({"state"}, 0)
    assert len({step.info["state"] for step in (first, meaning, later)}) == 3


@pytest.mark.parametrize("action", ["", ":", "?", "<think>Is age over 40?"])
def test_an_action_that_says_nothing_is_not_sent(personas, action):
    say, script, _ = game(personas, oracle="llm")
    assert (say(action).observation[0]["content"], script.asked) == ("Unknown.", [])


def test_an_unreadable_verdict_is_asked_again_and_then_fails(personas):
    unreadable = ["No information.", "結婚してはいません。", "Eyes"]
    say, script, _ = game(personas, "I have no idea", "Perhaps yes, perhaps no", "いいえ。", *unreadable, oracle="llm")
    assert say("Is it fun?").observation[0]["content"] == "No." and "One word" in script.asked[1][-1]["content"]
    with pytest.raises(HelperError, match="3 replies that could not be read"):
        say("Is it fun?")


@pytest.mark.parametrize(
    ("language", "action", "drifted"),
    [
        ("ja", "<think>P1 と P3 は marital_status が違う。</think>Is it so, my friend?", False),
        ("ja", "<think>Let me split by age: 東京都 has two.</think>年齢は40歳以上ですか？", True),
        ("ja", "<think>我们需要先问一下这个人的年龄是不是超过四十岁然后再问性别</think>はい", True),
        ("ja", "Answer: P3", False),
        ("en", "<think>Two live in 東京都.</think>Is prefecture 東京都?", False),
        ("en", "Сначала спросим про возраст. Is age", True),
    ],
)
def test_drift_is_judged_by_the_reasoning_less_what_it_quotes(language, action, drifted):
    assert has_drifted(action, language, "name | marital_status | prefecture\nP1 | 既婚 | 東京都") == drifted
