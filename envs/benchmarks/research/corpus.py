"""Serves a site without a network, from a folder of HTML or from pages in memory, and searches it by BM25."""

import functools
import mimetypes
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from yarl import URL

from counterturn.envs.benchmarks.research.pages import Allowance, Hit, Resource, Unreadable
from counterturn.envs.benchmarks.research.text import Document, decoded, parse
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.data.data_sets import TABLES
from counterturn.envs.data.records import column_key, read_records
from counterturn.envs.toolkit.bm25 import BM25, stop_words, terms

ORIGIN = URL("http://site.test/")
"""Every corpus appears under this reserved host name, wherever its files are kept."""
SUFFIXES = (".html", ".htm", ".xhtml")
SNIPPET = 160
"""A search result's snippet is cut at this many characters."""


def url_of(name: str) -> str:
    """Returns the URL under which the policy sees a file of the corpus."""
    return str(ORIGIN.with_path(name))


class Corpus:
    """Serves and searches a fixed set of files, as a `Source`.

    A URL is looked up among the names in `files` and is never turned into a path, so it can reach no other file.
    """

    def __init__(self, files: Mapping[str, Path | bytes]) -> None:
        self._files = files
        self._indexing = threading.Lock()
        self.names = [name for name in files if name.lower().endswith(SUFFIXES)]
        self.identity = f"corpus {derive_seed(*(_version(name, file) for name, file in files.items()))}"

    async def get(self, url: URL, allowance: Allowance) -> Resource:
        if url.origin() != ORIGIN.origin():
            raise Unreadable(f"Only pages under {ORIGIN} can be fetched.")
        path = url.path.strip("/")
        name = path if path in self._files else f"{path}/index.html".lstrip("/")
        if name not in self._files:
            raise Unreadable("There is no such page (HTTP 404).")
        file = self._files[name]
        allowance.spend(file.stat().st_size if isinstance(file, Path) else len(file))
        return self._resource(name)

    def find(self, query: str, count: int) -> list[Hit]:
        """Returns the best pages that share a word with the query. Ties keep the corpus's order."""
        with self._indexing:  # A group's episodes start at once, and only the first should do the work.
            index = self._index
        return [_hit(self.names[at], index.documents[at], index.terms(query)) for at in index.bm25.best(query, count)]

    @functools.cached_property
    def _index(self) -> "_Index":
        return _Index([parse(decoded(self._resource(name))) for name in self.names])

    def _resource(self, name: str) -> Resource:
        file = self._files[name]
        content_type = mimetypes.guess_type(f"/{name}")[0] or "application/octet-stream"
        return Resource(url_of(name), content_type, file.read_bytes() if isinstance(file, Path) else file)


class _Index:
    """Holds the parsed pages and their BM25 index, which ignores stop words."""

    def __init__(self, documents: list[Document]) -> None:
        self.documents = documents
        self._stop_words = stop_words()
        # The title counts twice.
        self.bm25 = BM25(
            (f"{page.title} {page.title} {page.description} {page.text}" for page in documents), self.terms
        )

    def terms(self, text: str) -> list[str]:
        return [term for term in terms(text) if term not in self._stop_words]


def open_folder(folder: Path, questions: Path | None = None) -> Corpus:
    """Returns a folder as a corpus.

    It leaves out hidden files, links that lead outside, the file of `questions` and any other table of answers.
    """
    require(folder.is_dir(), f"env.corpus={folder} is not a folder.")
    root = folder.resolve()
    withheld = questions.resolve() if questions else None
    files = {}
    for path in sorted(root.rglob("*")):
        name = path.relative_to(root).as_posix()
        if "/." in f"/{name}" or not name.isprintable() or not path.is_file():
            continue
        target = path.resolve()
        is_withheld = withheld and target.is_relative_to(withheld) and target.suffix.lower() in TABLES
        if target.is_relative_to(root) and not (is_withheld or _has_answers(target)):
            files[name] = target
    corpus = Corpus(files)
    require(corpus.names, f"env.corpus={folder} has no page. It needs files that end in {', '.join(SUFFIXES)}.")
    return corpus


def _has_answers(file: Path) -> bool:
    """Says whether a file is a table with a column of answers, such as the held-out questions or a copy of them."""
    if file.suffix.lower() in TABLES:
        with suppress(InputError):
            for _, record in read_records(file):
                return any(column_key(name) in ("answer", "finalanswer") for name in record)
    return False


def _version(name: str, file: Path | bytes) -> str:
    if isinstance(file, bytes):
        return f"{name} {derive_seed(file.decode())}"
    status = file.stat()
    return f"{name} {file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"  # A copy may keep its mtime.


def _hit(name: str, document: Document, query: list[str]) -> Hit:
    """Returns a page's search result.

    The snippet is its description, or else the line with most of the query's words.
    """
    wanted = set(query)
    lines = [line for line in document.text.split("\n") if line != document.title] or [""]
    snippet = document.description or max(lines, key=lambda line: sum(map(line.casefold().__contains__, wanted)))
    return Hit(url_of(name), document.title or name, snippet[:SNIPPET] + "..." * (len(snippet) > SNIPPET))
