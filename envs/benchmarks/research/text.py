"""Extracts an HTML page's text without a browser, with one line for each block and for each row of a table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lxml import etree
from w3lib.encoding import html_to_unicode

from counterturn.envs.benchmarks.research.pages import Resource

UNSEEN = frozenset(("script", "style", "template", "title", "select", "iframe"))
BLOCKS = re.compile(
    r"p|div|br|hr|h[1-6]|li|[uod]l|d[td]|tr|table|caption|pre|blockquote|figure|figcaption|svg|form|center|"
    r"section|article|aside|header|footer|nav|main|details|summary|address"
)
HIDING = re.compile(r"display\s*:\s*none", re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    """Holds a page's title, its meta description and its visible text."""

    title: str
    description: str
    text: str


def decoded(resource: Resource) -> str:
    """Returns a file as text, in the encoding that its content type or its own markup declares."""
    return html_to_unicode(resource.content_type, resource.body)[1]


def parse(html: str) -> Document:
    """Returns the title, description and visible text of an HTML page."""
    reader = _Reader()
    parser = etree.HTMLParser(target=reader, encoding="utf-8", huge_tree=True)  # Or it stops at a large inline image.
    etree.fromstring(f"{html} ".encode(errors="replace"), parser)
    lines = (line.rstrip() for line in "".join(reader.pieces).split("\n"))
    return Document(" ".join(reader.title.split()), reader.description, "\n".join(line for line in lines if line))


class _Reader:
    """Collects visible text as the target of lxml's parser, which closes every element that it opens."""

    def __init__(self) -> None:
        self.pieces = ["\n"]
        self.title = self.description = ""
        self._hidden = self._preformatted = self._cells = 0
        self._titling = False

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._titling = tag == "title" and not self.title
        if tag == "meta" and attributes.get("name", "").lower() == "description":
            self.description = " ".join(attributes.get("content", "").split())
        if self._hidden or tag in UNSEEN or "hidden" in attributes or HIDING.search(attributes.get("style", "")):
            self._hidden += 1
        elif tag in ("td", "th"):
            self._write(" | " * bool(self._cells))
            self._cells += 1
        elif tag == "img" and attributes.get("alt"):
            self._write(f" [image: {attributes['alt']}] ")
        else:
            self._cells *= tag != "tr"
            self._preformatted += tag == "pre"
            self._separate(tag)

    def end(self, tag: str) -> None:
        self._titling = False
        if self._hidden:
            self._hidden -= 1
        else:
            self._preformatted -= tag == "pre"
            self._separate(tag)

    def data(self, text: str) -> None:
        if self._titling:
            self.title += text
        elif self._preformatted and not self._hidden:
            self.pieces.append(text)
        elif not self._hidden:
            self._write(text)

    def close(self) -> None:
        pass

    def _separate(self, tag: str) -> None:
        if BLOCKS.fullmatch(tag) and not (tag in ("p", "div") and self.pieces[-1].endswith("| ")):
            self.pieces.append("\n")
        elif tag == "text":  # A label in a drawing.
            self._write(" ")

    def _write(self, text: str) -> None:
        text = re.sub(r"\s+", " ", text)
        if text := text.lstrip() if self.pieces[-1].endswith((" ", "\n")) else text:
            self.pieces.append(text)
