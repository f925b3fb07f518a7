"""Holds the game's prompts and parsers in English and in Japanese."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from counterturn.envs.benchmarks.akinator.oracle import LONGEST_QUESTION

NEMOTRON_COLUMNS = {
    "性別": "sex",
    "年齢": "age",
    "婚姻状況": "marital_status",
    "学歴": "education_level",
    "職業": "occupation",
    "都道府県": "prefecture",
}
COMPARISONS = {
    "以上": "at least",
    "以下": "at most",
    "未満": "under",
    "より(?:上|大きい|高い)": "over",
    "より(?:下|小さい|低い)": "under",
}
ENGLISH_GUESS = re.compile(r"\banswer[\s*_]*:[\s*_`\[(\"']*p(\d{1,9})\b", re.IGNORECASE)
JAPANESE_GUESS = re.compile(r"(?:answer|答え|回答|解答)[\s*_]*:[\s*_`\[(\"'「]*p(\d{1,9})(?!\d)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Language:
    """Holds one language's texts for the policy and the LLM oracle, and the functions that parse the policy's text."""

    rules: str
    replies: dict[bool | None, str]
    last_call: str
    oracle: str
    reminder: str
    guesses: Callable[[str], list[str]]
    english: Callable[[str, Sequence[str]], str]
    """Translates a question about the given columns into the English that the exact oracle reads, or returns ""."""


def _from_japanese(text: str, columns: Sequence[str]) -> str:
    text = unicodedata.normalize("NFKC", text[-LONGEST_QUESTION:])
    for name, phrase in re.findall(r"([^\n。?:、]+?)(?<!で)は([^\n。?]+?)(?:です|でしょう)か", text)[-1:]:
        name = re.sub(r"^(?:その人|この人|あなた)の", "", name.strip()).strip("「」 ")
        column = name if name in columns else NEMOTRON_COLUMNS.get(name, name)
        phrase = re.sub(r"^(\d+)\s*[歳才]", r"\1", phrase.strip("、「」 "))
        for ending, comparison in COMPARISONS.items():
            if found := re.fullmatch(rf"([\d.,-]+)\s*{ending}", phrase):
                phrase = f"{comparison} {found[1]}"
        return f"Is {column} {phrase}?"
    return ""


LANGUAGES = {
    "en": Language(
        rules=(
            "I have picked one row of the table. Find it with yes/no questions, one per turn, each about one column, "
            "such as: Is the {column} {value}? You may ask {questions}. "
            "When you know the row, write Answer: and its name."
        ),
        replies={True: "Yes.", False: "No.", None: "Unknown."},
        last_call=" No questions are left. Give your answer.",
        oracle=(
            "Here is all that is known of someone:\n{row}\n\nA player asks a yes/no question about them. "
            "Reply with one word: Yes, No, or Unknown if these facts do not settle it or it is no such question."
        ),
        reminder="One word, please: Yes, No or Unknown. If it was no yes/no question, say Unknown.",
        guesses=ENGLISH_GUESS.findall,
        english=lambda text, columns: "",
    ),
    "ja": Language(
        rules=(
            "表の中から1行を選びました。「はい」か「いいえ」で答えられる質問を1回に1つずつして、その行を当ててください。"
            "例：{column}は{value}ですか？ 質問は{questions}回までです。日本語で考え、日本語で質問してください。"
            "分かったら「答え：」に続けて、その行の名前を書いてください。"
        ),
        replies={True: "はい。", False: "いいえ。", None: "不明です。"},
        last_call="質問の残りはありません。答えを書いてください。",
        oracle=(
            "ある人物について分かっていることは次の通りです。\n{row}\n\nプレイヤーがこの人物について質問します。"
            "「はい」「いいえ」のどちらか一語で答えてください。この情報では決められない場合や、"
            "そのような質問でない場合は「不明」と答えてください。"
        ),
        reminder="「はい」「いいえ」「不明」のどれか一語だけで答えてください。答えられない質問には「不明」と答えてください。",
        guesses=lambda text: JAPANESE_GUESS.findall(unicodedata.normalize("NFKC", text)),
        english=_from_japanese,
    ),
}
