"""Reduces a model's text to what can be shown to others or stored."""


def spoken(text: str | None) -> str:
    """Returns the text without its `<think>` reasoning, whether or not that was closed."""
    return (text or "").rpartition("</think>")[2].partition("<think>")[0]


def storable(text: str) -> str:
    """Returns the text with "?" for each lone surrogate, which JSON can spell but UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def says_nothing(text: str) -> bool:
    """Returns whether the text has no letter or digit, such as a lone ":".

    A judge model may well accept such text, so it is not sent to one.
    """
    return not any(character.isalnum() for character in text)
