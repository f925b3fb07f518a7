"""Builds the page as one HTML document, whose security policy allows only its own script and style."""

import base64
import hashlib
import json
from pathlib import Path

PAGE = Path(__file__).with_name("page")
SCRIPTS = (
    "elements",
    "address",
    "source",
    "chart",
    "curves",
    "episodes",
    "counterfactual",
    "branches",
    "credit",
    "turn",
    "group",
    "evaluations",
    "held_out",
    "task",
    "runs",
    "main",
)
"""The page's scripts, which are joined in this order and share one scope."""


def as_json(value: object) -> str:
    """Returns JSON that is safe inside an HTML element. Numbers that are not finite become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, separators=(",", ":")).replace("<", "\\u003c")


def document(embedded: object = None) -> tuple[str, str]:
    """Returns the HTML and its Content-Security-Policy.

    `embedded` is the data of an exported page, which is then not allowed to contact any server.
    """
    style = "\n".join(path.read_text(encoding="utf-8") for path in sorted(PAGE.glob("*.css"), key=_cascade))
    script = "\n".join((PAGE / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS)
    sources = "img-src data:" if embedded else "img-src 'self' data:; connect-src 'self'"
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; {sources}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    frame = (PAGE / "index.html").read_text(encoding="utf-8")
    return frame.format(policy=policy, style=style, script=script, held=as_json(embedded)), policy


def _cascade(path: Path) -> tuple[bool, str]:
    """Sorts the shared style sheet before those of single views, which may then override it."""
    return path.name != "style.css", path.name


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
