"""Keeps secrets out of recipes, which are stored and sent. No message repeats the value that it refuses."""

from urllib.parse import urlsplit

from counterturn.envs.core.errors import require


def require_variable(name: str, value: str) -> None:
    """Raises `InputError` unless the key `name` is empty or looks like the name of an environment variable."""
    require(
        not value or (value.isidentifier() and value.isupper()),
        f"{name} is the name of an environment variable, in capitals, such as OPENAI_API_KEY. "
        "The key itself is never put in a recipe.",
    )


def require_plain_url(name: str, url: str) -> None:
    """Raises `InputError` unless the key `name` is empty or an HTTP(S) URL with no password, query or fragment."""
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        plain = reachable and "@" not in parts.netloc and not (parts.query or parts.fragment)
    except ValueError:
        plain = False
    require(not url or plain, f"{name} must be of the form http://HOST/… or https://…, with no password and no query.")
