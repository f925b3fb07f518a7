"""Reads BrowseComp, Xbench-DS, GAIA, Seal-0, HotpotQA or a user's own table. The columns say which it is."""

import base64
import hashlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from counterturn.envs.core.errors import InputError, require


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    support: dict[str, str] = field(default_factory=dict)
    """The title of each gold page, by its address in the set's own site."""
    subject: str = ""
    """Questions of one subject are held out together."""
    canary: str = ""
    attachment: bool = False


@dataclass
class QuestionSet:
    name: str
    questions: list[Question]
    site: dict[str, bytes] = field(default_factory=dict)
    """The pages that come with it."""
    encrypted: bool = False
    splits: Sequence[str] = ()
    """The split in which the data set has each question."""
    _warned: bool = False

    def warn_of_plain_text(self) -> None:
        if self.encrypted and not self._warned:
            self._warned = True
            logging.getLogger(__name__).warning(
                f"{self.name} is distributed encrypted, and its authors ask that its plain text stay off the web. "
                "Episodes hold its questions and answers in plain text: do not publish a run's folder or output."
            )


def read_questions(path: Path, rows: list[dict[str, str]]) -> QuestionSet:
    columns = rows[0].keys()
    asked = next((key for key in ("question", "problem", "prompt") if key in columns), "")
    answered = next((key for key in ("answer", "finalanswer") if key in columns), "")
    require(asked and answered, f"{path} needs the columns question and answer. It has: {', '.join(columns):.200}.")
    cipher = {"problem": "BrowseComp", "prompt": "Xbench-DS"}.get(asked, "") if "canary" in columns else ""
    questions = []
    for number, row in enumerate(rows, 1):
        where, text, answer, canary = f"{path}, question {number}", row[asked], row[answered], row.get("canary", "")
        if cipher:
            require(canary, f"{where} has no canary, which is the key to its text.")
            key = hashlib.sha256(canary.encode()).digest() if cipher == "BrowseComp" else canary.encode()
            text, answer = _decrypt(text, key, where), _decrypt(answer, key, where)
        require(text and answer, f"{where} has no {answered if text else asked}.")
        require(
            answer != "?", f"{where} has the answer '?'. GAIA keeps its test answers private: use its validation set."
        )
        questions.append(Question(text, answer, canary=canary, attachment=bool(row.get("filename"))))
    return QuestionSet(cipher or path.name, questions, encrypted=bool(cipher))


def _decrypt(text: str, key: bytes, where: str) -> str:
    try:
        sealed = base64.b64decode(text, validate=True)
        return bytes(byte ^ mask for byte, mask in zip(sealed, itertools.cycle(key))).decode().strip()
    except ValueError:
        raise InputError(
            f"{where} cannot be decrypted with its canary. Give the file as it is distributed, or if it is plain "
            "text, name its first column question."
        ) from None
