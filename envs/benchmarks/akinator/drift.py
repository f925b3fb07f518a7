"""Whether a turn's reasoning has left the script of the game's language, which tends to come before a collapse."""

import re

KANA, HAN = "\u3040-\u30ff\uff66-\uff9f", "\u3005\u3400-\u9fff"
WORD = re.compile(rf"[{KANA}{HAN}]{{1,2}}|[^\W\d_{KANA}{HAN}]{{2,}}")
"""Two characters of Japanese or Chinese count as a word. A single letter is a name, as in P3."""
SCRIPTS = {"en": re.compile("[A-Za-z\u00c0-\u024f]"), "ja": re.compile(f"[{KANA}{HAN}]")}
CHINESE_WORDS = 10
"""So many without kana are not Japanese."""


def has_drifted(action: str, language: str, table: str) -> bool:
    """True if most words are in another script. Without a `<think>` block, the whole action counts as reasoning.

    Words that are quoted from the table count for neither side.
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
