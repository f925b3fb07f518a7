"""The oracle that also takes questions of meaning. Only its verdict reaches the policy."""

import re
from collections.abc import Mapping

from counterturn.envs.akinator.languages import Language
from counterturn.envs.akinator.oracle import LONGEST_QUESTION
from counterturn.envs.llm import HelperLLM
from counterturn.envs.speech import says_nothing

VERDICTS = {"yes": True, "no": False, "unknown": None, "はい": True, "いいえ": False, "不明": None}
VERDICT = re.compile(rf"(?<!\w)({'|'.join(VERDICTS)})(?:です)?(?=[ \t]*(?:[^\w\s]|$))", re.MULTILINE)
"""A word that stands by itself, unlike the first of "No idea"."""


def ask_oracle(llm: HelperLLM, language: Language, row: Mapping[str, str], action: str) -> bool | None:
    """It sees the target's row without its name, and the line of the action's last question."""
    end = max(action.rfind("?"), action.rfind("\N{FULLWIDTH QUESTION MARK}")) + 1
    question = (action[:end] or action).strip().rpartition("\n")[2][-LONGEST_QUESTION:]
    if says_nothing(question):
        return None
    facts = "\n".join(f"{column}: {value}" for column, value in row.items())
    messages = [{"role": "system", "content": language.oracle.format(row=facts)}, {"role": "user", "content": question}]

    def read(reply: str) -> bool | None:
        found = [VERDICTS[word] for word in VERDICT.findall(reply.lower())]
        if len(set(found)) == 1 or VERDICT.match(reply.lower().lstrip("*「\"' ")):
            return found[0]
        # The same request would get the same reply from a model at temperature 0.
        messages.extend([{"role": "assistant", "content": reply}, {"role": "user", "content": language.reminder}])
        raise ValueError("it said none of yes, no and unknown, or several.")

    verdict: bool | None = llm.ask(messages, read)
    return verdict
