"""Finds the mark with which an agent says that a call is not to be trained."""

from collections.abc import Mapping

from counterturn.envs.core.errors import require

UNTRAINED = "untrained"
HEADER = "Counterturn-Train"


def is_to_be_trained(body: object, headers: Mapping[str, str]) -> bool:
    """Returns False if a request's model has a name that ends in `untrained`, or its header says `false`.

    Every framework lets its user name the model. `headers` must find a name whatever its case.
    """
    said = headers.get(HEADER, "true").strip().lower()
    require(said in ("true", "false"), f"The header {HEADER} must be true or false, and is {said!r:.80}.")
    model = body.get("model") if isinstance(body, dict) else None
    return said == "true" and not str(model).lower().endswith(UNTRAINED)
