"""Handles images in messages. An environment gives their bytes, and the record holds a name made of their content."""

import hashlib
import io
import re
from collections.abc import Iterable

from counterturn.envs.core.protocol import Message

MOST_PIXELS = 2**25
MOST_ASPECT = 200
"""Qwen-VL takes no thinner image."""
NAME = re.compile(r"[0-9a-f]{32}-(\d+)x(\d+)\.(?:png|jpeg)")
"""Matches an image's name: the start of its SHA-256, then its width and height, which decide its token count."""

Images = dict[str, bytes]
"""Image files by name."""


def name_of(image: bytes) -> str:
    """Returns an image's name. Raises `ValueError` unless it is a whole PNG or JPEG file within the limits."""
    from PIL import Image  # Here, since an environment's own interpreter may lack it.

    try:
        with Image.open(io.BytesIO(image), formats=("PNG", "JPEG")) as file:
            if file.width * file.height > MOST_PIXELS or max(file.size) > MOST_ASPECT * min(file.size):
                raise ValueError(
                    f"An image has {file.width} × {file.height} pixels. The most is {MOST_PIXELS}, "
                    f"with one side at most {MOST_ASPECT} times the other."
                )
            file.load()  # A file that is cut short must fail its episode, and not the learner.
            kind = "png" if file.format == "PNG" else "jpeg"
            return f"{hashlib.sha256(image).hexdigest()[:32]}-{file.width}x{file.height}.{kind}"
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"An image is not a whole PNG or JPEG file: {error}") from error


def size_of(name: str) -> tuple[int, int]:
    """Returns the width and height in an image's name."""
    found = NAME.fullmatch(name)
    assert found, name
    return int(found[1]), int(found[2])


def names_in(messages: Iterable[Message]) -> list[str]:
    """Returns the names of the images in the messages, in order.

    An older record or a transcript may hold other data under `images`, which is skipped.
    """
    lists = (entries for message in messages if isinstance(entries := message.get("images"), list))
    return [name for entries in lists for name in entries if isinstance(name, str) and NAME.fullmatch(name)]


def named(messages: list[Message], images: Images) -> list[Message]:
    """Returns the messages with a name in place of each image's bytes, and adds the bytes to `images`."""

    def name(image: object) -> object:
        if not isinstance(image, bytes):
            return image
        images[image_name := name_of(image)] = image
        return image_name

    return [
        message | {"images": list(map(name, entries))}
        if isinstance(entries := message.get("images"), list)
        else message
        for message in messages
    ]


def with_content(message: Message, content: str) -> Message:
    """Returns the message with this text as its content, and without its images."""
    return {key: value for key, value in message.items() if key != "images"} | {"content": content}
