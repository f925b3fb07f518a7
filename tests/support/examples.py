"""Finds the code blocks of the manual, and the commands in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SUFFIXES = {"python": "py", "json": "jsonl?"}


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str
    file: str
    """The last file of its language that the paragraph before it names, if any."""

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def commands(self):
        """Yields the arguments of each `counterturn` command in a shell block, also under `ray job submit`."""
        for line in self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else ():
            words = shlex.split(line.removesuffix("&"), comments=True)
            words = words[words.index("--") + 1 :] if "--" in words else words
            if words and Path(words[0]).name == "counterturn":
                yield words[1:]


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for found in FENCED.finditer(text):
        before = text[: found.start()]
        language, body = found.groups()
        paragraph = before.rstrip().rpartition("\n\n")[2]
        names = re.findall(rf"`(\w+\.{SUFFIXES.get(language, language)})[`:]", paragraph)
        yield Block(page, before.count("\n") + 1, language, body, names[-1] if names else "")
