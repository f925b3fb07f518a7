"""Checks the manual's links, the keys and commands that it names, and the generated page of keys."""

import re
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import typer

from counterturn.cluster.cli.main import app
from counterturn.cluster.config.loader import BUILT_IN
from counterturn.cluster.config.parse import load_recipe, recipe_table
from counterturn.cluster.config.validation import flatten

from manual import keys

ROOT = keys.DOCS.parent
PAGES = [ROOT / "README.md", *sorted(keys.DOCS.rglob("*.md"))]
KEYS = [key for _, _, section in keys.sections() for key in section]


def text_of(name):
    return (keys.DOCS / name).read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """Returns the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields the file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def broken_links(page):
    return [
        f"{page.name}: {path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@dataclass
class Inherited:
    rate: float = 1e-6
    """Over two
    | lines."""


@dataclass
class Example(Inherited):
    constant: ClassVar[bool] = True
    inner: Inherited | None = None
    undescribed: int = 0
    kinds: list[Literal["a", "b"]] = field(default_factory=lambda: ["a"])
    """Some."""


def test_a_field_becomes_a_row():
    assert list(map(keys.row, keys.keys_of(Example, "x."))) == [
        r"| `x.rate` | `1e-6` | Over two \| lines. |",
        r"| `x.inner.rate` | `1e-6` | Over two \| lines. |",
        "| `x.undescribed` | `0` |  |",
        "| `x.kinds` | `a` | Some. Choices: `a`, `b`. |",
    ]


def test_every_key_has_a_description():
    assert [key.name for key in KEYS if not key.description] == []


def test_the_page_of_keys_is_current():
    assert text_of("reference/keys.md") == keys.page(), "Run `make keys`."


def test_the_page_of_keys_has_all_that_a_recipe_stores():
    stored = {key for name in ("starter", "demo") for key in flatten(recipe_table(load_recipe(name)))}
    assert stored - {key.name for key in KEYS} == set()


def test_the_pages_name_no_key_that_does_not_exist():
    known = {key.name for key in KEYS}
    sections = "|".join({name.partition(".")[0] for name in known if "." in name} - {"llm"})
    named = {
        (page.name, name)
        for page in PAGES
        for name in re.findall(rf"`((?:{sections})\.[a-z_.]*[a-z])[`=]", prose(page))
        if not re.match(r"eval\.llm|credit\.brevity|.*\.(jsonl|toml|py|md|safetensors)$", name)
    }
    assert len(named) > 100
    # A name may be a section, or an entry of a key that is a table.
    assert [
        (page, name)
        for page, name in sorted(named)
        if not any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for key in known)
    ] == []


def test_every_link_leads_somewhere():
    assert [link for page in PAGES for link in broken_links(page)] == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# Weights & `b_c`\n[ok](#weights--b_c) [ok](https://a.test) [x](b.md) [y](#d)\n```\n# d\n```\n")
    assert broken_links(page) == ["a.md: b.md#", "a.md: a.md#d"]


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), [PAGES[0].resolve()]
    while waiting:
        reached.add(page := waiting.pop())
        waiting += [path for path, _ in links(page) if path.suffix == ".md" and path.exists() and path not in reached]
    assert {page.resolve() for page in PAGES} - reached == set()


def test_every_command_and_option_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = typer.main.get_command(app).commands
    assert set(re.findall(r"(?m)^\| `counterturn (\w+)", text_of("reference/commands.md"))) == set(commands)
    options = [(*param.opts, *param.secondary_opts) for command in commands.values() for param in command.params]
    assert [names for names in options if names[0].startswith("--") and not any(n in manual for n in names)] == []


def test_every_built_in_recipe_is_listed():
    assert [
        path.stem for path in BUILT_IN.glob("*.toml") if f"`{path.stem}`" not in text_of("reference/recipes.md")
    ] == []
