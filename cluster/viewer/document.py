"""The page as one HTML document, whose policy lets its own script and style run and nothing else."""

import base64
import hashlib
import json
from pathlib import Path

PAGE = Path(__file__).with_name("page")
SCRIPTS = ("elements", "source", "curves", "episodes", "counterfactual", "turn", "group", "main")
"""They share one scope, in this order."""


def as_json(value: object) -> str:
    """A number that is not finite becomes null, and no character can end the element that holds the text."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, separators=(",", ":")).replace("<", "\\u003c")


def document(held: object = None) -> tuple[str, str]:
    """The HTML and its Content-Security-Policy. A page that is given what it shows may ask no server."""
    style = (PAGE / "style.css").read_text(encoding="utf-8")
    script = "\n".join((PAGE / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS)
    reach = "img-src data:" if held else "img-src 'self' data:; connect-src 'self'"
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; {reach}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    frame = (PAGE / "index.html").read_text(encoding="utf-8")
    return frame.format(policy=policy, style=style, script=script, held=as_json(held)), policy


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
