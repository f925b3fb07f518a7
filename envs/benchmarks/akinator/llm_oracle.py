"""Answers free-form questions with an LLM. Only its verdict reaches the policy."""

from collections.abc import Mapping

from counterturn.envs.benchmarks.akinator.languages import Language
from counterturn.envs.benchmarks.akinator.oracle import LONGEST_QUESTION
from counterturn.envs.core.llm import HelperLLM, Reminder
from counterturn.envs.core.replies import read_choice
from counterturn.envs.core.speech import says_nothing

VERDICTS = {"yes": True, "no": False, "unknown": None, "はい": True, "いいえ": False, "不明": None}


def ask_oracle(llm: HelperLLM, language: Language, row: Mapping[str, str], action: str) -> bool | None:
    """Returns the LLM's verdict on the action's last question: True, False, or None for "unknown".

    The LLM sees the target's row without its name, and only the line that holds the question.
    """
    end = max(action.rfind("?"), action.rfind("\N{FULLWIDTH QUESTION MARK}")) + 1
    question = (action[:end] or action).strip().rpartition("\n")[2][-LONGEST_QUESTION:]
    if says_nothing(question):
        return None
    facts = "\n".join(f"{column}: {value}" for column, value in row.items())
    messages = [{"role": "system", "content": language.oracle.format(row=facts)}, {"role": "user", "content": question}]

    def read(reply: str) -> bool | None:
        try:
            return read_choice(reply, VERDICTS, question)
        except ValueError:
            raise Reminder(language.reminder) from None

    verdict: bool | None = llm.ask(messages, read)
    return verdict
