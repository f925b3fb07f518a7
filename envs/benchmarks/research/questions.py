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
class ResearchQuestion:
    """Holds one task: the question, its gold answer, and what the data set says about it."""

    text: str
    answer: str
    support: dict[str, str] = field(default_factory=dict)
    """Maps the URL of each gold page, in the set's own site, to its title."""
    subject: str = ""
    """Questions with the same subject are held out together."""
    canary: str = ""
    attachment: bool = False


@dataclass
class QuestionSet:
    """Holds a data set's questions, and the site that comes with them, if any."""

    name: str
    questions: list[ResearchQuestion]
    site: dict[str, bytes] = field(default_factory=dict)
    """Maps the file name of each page that comes with the questions to its HTML."""
    encrypted: bool = False
    splits: Sequence[str] = ()
    """Gives the split in which the data set has each question."""
    _warned: bool = False

    def warn_of_plain_text(self) -> None:
        """Logs a warning, once, if the set is distributed encrypted, since stored episodes hold it in plain text."""
        if self.encrypted and not self._warned:
            self._warned = True
            logging.getLogger(__name__).warning(
                f"{self.name} is distributed encrypted, and its authors ask that its plain text stay off the web. "
                "Episodes hold its questions and answers in plain text: do not publish a run's folder or output."
            )


def read_questions(path: Path, rows: list[dict[str, str]]) -> QuestionSet:
    """Returns the questions in a table's rows, decrypting those of BrowseComp and Xbench-DS."""
    columns = rows[0].keys()
    asked = next((key for key in ("question", "problem", "prompt") if key in columns), "")
    answered = next((key for key in ("answer", "finalanswer") if key in columns), "")
    require(asked and answered, f"{path} needs the columns question and answer. It has: {', '.join(columns):.200}.")
    cipher = {"problem": "BrowseComp", "prompt": "Xbench-DS"}.get(asked, "") if "canary" in columns else ""
    questions = []
    for number, row in enumerate(rows, 1):
        where = f"{path}, question {number}"
        text = row[asked]
        answer = row[answered]
        canary = row.get("canary", "")
        if cipher:
            require(canary, f"{where} has no canary, which is the key to its text.")
            key = hashlib.sha256(canary.encode()).digest() if cipher == "BrowseComp" else canary.encode()
            text, answer = _decrypt(text, key, where), _decrypt(answer, key, where)
        require(text and answer, f"{where} has no {answered if text else asked}.")
        require(
            answer != "?", f"{where} has the answer '?'. GAIA keeps its test answers private: use its validation set."
        )
        questions.append(ResearchQuestion(text, answer, canary=canary, attachment=bool(row.get("filename"))))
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
