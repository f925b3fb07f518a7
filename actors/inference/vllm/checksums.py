"""Computes the checksum of the weights that vLLM holds, from what each of a replica's workers reports."""

import logging
import zlib
from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor

from counterturn.actors.weight_sync.broadcast import CHECKSUMS, Manifest, checksum

SAMPLE = 4096
"""How many of a parameter's values are compared between workers, beside its checksum."""
PLAIN_KINDS = {"weight", "bias", "gate_up_proj", "down_proj"}
"""vLLM keeps the values of these kinds of parameter, so a model that has no other must match its checksum."""


class Term(TypedDict):
    """Describes one worker's part of a parameter."""

    checksum: int
    shape: list[int]
    digest: int
    """A hash of its first values. Two small shards have the same checksum too often."""
    constant: bool
    """Whether those values are all alike, so that two shards may be equal."""


class Report(TypedDict):
    """Says what one worker has received in an update, and what it holds after it."""

    received: int
    terms: dict[str, Term]
    unwritten: list[str]
    """The parameters that the worker's first whole update did not write."""


def describe(weight: Tensor) -> Term:
    """Returns the term of a parameter that is in the learner's type."""
    sample = weight.detach().flatten()[:SAMPLE].cpu().contiguous()
    return Term(
        checksum=checksum([weight]),
        shape=list(weight.shape),
        digest=zlib.crc32(sample.view(torch.uint8).numpy().tobytes()),
        constant=bool((sample == sample[:1]).all()),
    )


class HeldChecksum:
    """Sums a replica's parameters so that the result can equal the learner's checksum, whatever the model's family.

    The first update shows which parameters the learner does not train, and whether vLLM keeps the values as they come.
    """

    def __init__(self) -> None:
        self.exact: bool | None = None
        """It is False if vLLM changes values as it loads them, and None until a whole update has shown which."""

    def after_update(self, reports: Sequence[Report], manifest: Manifest) -> int:
        """Returns the checksum to compare with the learner's: of what is held if that is `exact`, or of what came."""
        unwritten = {name for report in reports for name in report["unwritten"]}
        shapes = {shape for _, shape in manifest}
        held = 0
        for name in reports[0]["terms"].keys() - unwritten:
            first, *others = terms = [report["terms"][name] for report in reports]
            may_be_whole = not first["constant"] or tuple(first["shape"]) in shapes
            is_replicated = may_be_whole and all(term == first for term in others)
            held += first["checksum"] if is_replicated else sum(term["checksum"] for term in terms)
        held %= CHECKSUMS

        received = {report["received"] for report in reports}
        if self.exact is None:
            # An unwritten parameter of a kind that the learner trains is one that vLLM has skipped.
            kinds = {"weight"} | {_kind(name) for name, _ in manifest}
            written = set(map(_kind, reports[0]["terms"].keys() - unwritten))
            may_change_form = not PLAIN_KINDS.issuperset(kinds | written)
            if received == {held}:
                self.exact = True
            elif may_change_form and len(received) == 1 and kinds.isdisjoint(map(_kind, unwritten)):
                self.exact = False
                logging.getLogger(__name__).warning(
                    "vLLM has loaded every weight, but keeps some in another form. So this model's checksum covers "
                    "only their transport, and a wrong weight is left to the self-check of log-probabilities."
                )
        return received.pop() if self.exact is False and len(received) == 1 else held


def _kind(name: str) -> str:
    """Returns the last part of a parameter's name, such as `sinks`. That of the experts' `w2_weight` is `weight`."""
    leaf = name.rpartition(".")[2]
    return "weight" if leaf.endswith("_weight") else leaf
