"""Refuses a user's class that could not be built or called, which would fail with no line of theirs to show."""

import dataclasses
import inspect

from counterturn.envs.core.errors import InputError, require


def require_protocol(kind: type, protocol: type) -> None:
    """Raises `InputError` if a class lacks a method of `protocol`, has a wrong signature, or cannot be built."""
    missing = sorted(getattr(kind, "__abstractmethods__", ()))
    require(not missing, f"{kind.__name__} must define {' and '.join(missing)}.")
    for name, hook in inspect.getmembers(protocol, inspect.isfunction):
        if inspect.isfunction(override := inspect.getattr_static(kind, name)):
            expected = list(inspect.signature(hook).parameters)
            try:
                inspect.signature(override, follow_wrapped=False).bind(*expected)
            except TypeError:
                raise InputError(f"{kind.__name__}.{name} must take ({', '.join(expected)}).") from None
    if not dataclasses.is_dataclass(kind):
        try:
            inspect.signature(kind).bind()
        except TypeError:
            raise InputError(f"{kind.__name__} takes arguments. Make it a @dataclass, whose fields are keys.") from None
