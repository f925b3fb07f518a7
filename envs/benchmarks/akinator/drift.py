"""Detects reasoning that drifts out of the game's writing system, which tends to precede a training collapse."""

import re

KANA, HAN = "\u3040-\u30ff\uff66-\uff9f", "\u3005\u3400-\u9fff"
WORD = re.compile(rf"[{KANA}{HAN}]{{1,2}}|[^\W\d_{KANA}{HAN}]{{2,}}")
"""Matches a word. Two characters of Japanese or Chinese count as one. A single letter, as in the name P3, does not."""
SCRIPTS = {"en": re.compile("[A-Za-z\u00c0-\u024f]"), "ja": re.compile(f"[{KANA}{HAN}]")}
CHINESE_WORDS = 10
"""Reasoning with at least this many words and no kana is taken to be Chinese, not Japanese."""


def has_drifted(action: str, language: str, table: str) -> bool:
    """Returns whether most words of the reasoning are in a writing system other than the language's.

    Without a `<think>` block, the whole action counts as reasoning. Words quoted from the table are ignored.
    """
    thought, closed, _ = action.rpartition("</think>")
    reasoning = (thought if closed else action).replace("<think>", "")
    if language == "en" and reasoning.isascii():
        return False
    quoted = {*WORD.findall(table), "Answer"}
    words = [word for word in WORD.findall(reasoning) if word not in quoted]
    if language == "ja" and len(words) >= CHINESE_WORDS and not re.search(f"[{KANA}]", reasoning):
        return True
    return sum(not SCRIPTS[language].match(word) for word in words) > len(words) / 2
