"""What of a text can be passed on to others."""


def spoken(text: str | None) -> str:
    """The text without its reasoning, whether or not that was closed."""
    return (text or "").rpartition("</think>")[2].partition("<think>")[0]


def storable(text: str) -> str:
    """With "?" for each half of a surrogate pair, which JSON can spell and which could be neither sent nor stored."""
    return text.encode(errors="replace").decode()


def says_nothing(text: str) -> bool:
    """True of an empty text or a lone ":", which a model that judges may well accept. Such text is not sent to one."""
    return not any(character.isalnum() for character in text)
