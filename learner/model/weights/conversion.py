"""Converts weights between the layout of a model's files and that of its modules, by transformers' own mapping.

Published files may use other names, and hold each expert apart where the model stacks them. transformers converts all
weights in one call. Here its operations run when a weight is read, and on only the experts that are asked for.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from counterturn.learner.model.weights.lazy import LazyTensor

Weights = dict[str, LazyTensor]


def to_model_layout(stored: Mapping[str, LazyTensor], model: Any) -> Weights:
    """Returns those of a checkpoint's tensors that the model has, as `from_pretrained` would name and shape them.

    The model keeps the conversions that were needed, for `to_stored_layout`.
    """
    transforms = get_model_conversion_mapping(model)
    renamings, converters = _by_kind(transforms)
    expected = model.state_dict()

    def rename(key: str) -> tuple[str, str | None]:
        name, pattern = rules.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        return (key, None) if name not in expected and key in expected else (name, pattern)

    weights = _convert(stored, rename, converters, model, expected)
    # `from_pretrained` leaves them under this private name, and `save_pretrained` looks there.
    model._weight_conversions = [each for each in transforms if each.was_used()]
    return weights


def to_stored_layout(weights: Mapping[str, LazyTensor], model: Any, keep_prefixes: bool) -> Weights:
    """Returns a plain model's weights as `save_pretrained` would name and shape them, as its starting files do.

    Without `keep_prefixes`, a language model that was taken out of a larger one does not get that one's names back.
    """
    used = getattr(model, "_weight_conversions", None) or []
    used = [each for each in used if keep_prefixes or not isinstance(each, rules.PrefixChange)]
    renamings, converters = _by_kind([each.reverse_transform() for each in reversed(used)])
    rename = partial(rules.rename_source_key, weight_renamings=renamings, weight_converters=converters, reverse=True)
    # An operation may look up a parameter's shape, and under LoRA the model itself has other names.
    plain = SimpleNamespace(config=model.config, get_parameter=weights.__getitem__)
    return _convert(weights, rename, converters, plain, None)


def _by_kind(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [each for each in transforms if isinstance(each, rules.WeightRenaming)]
    return renamings, [each for each in transforms if isinstance(each, rules.WeightConverter)]


def _convert(
    tensors: Mapping[str, LazyTensor],
    rename: Callable[[str], tuple[str, str | None]],
    converters: Sequence[Any],
    model: Any,
    wanted: Container[str] | None,
) -> Weights:
    """Renames tensors and applies converters. `rename` also returns the pattern of the converter that takes one."""
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    weights: Weights = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(tensors, key=rules.dot_natural_key):  # Expert 2 comes before expert 10.
        name, pattern = rename(key)
        if wanted is not None and name not in wanted:
            continue
        if pattern is None:
            weights.setdefault(name, tensors[key])
        else:
            conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name, model))
            conversion.inputs[pattern].append(tensors[key])
    for conversion in conversions.values():
        weights.update(conversion.outputs())
    return weights


@dataclass(frozen=True)
class _Conversion:
    """One use of a converter, such as the stacking of one layer's experts."""

    converter: Any
    name: str
    model: Any
    inputs: dict[str, list[LazyTensor]] = field(default_factory=lambda: defaultdict(list))
    """The tensors that match each of the converter's patterns."""

    def outputs(self) -> Iterator[tuple[str, LazyTensor]]:
        """Yields what the converter makes. Raises `ValueError` if the inputs do not fit together."""
        operations = self.converter.operations
        try:
            shapes = self._run(LazyTensor.meta)
        except RuntimeError as error:
            raise ValueError(f"the parts of {self.name} do not fit together ({error})") from None
        stacks = _is_on_experts(operations[0], rules.MergeModulelist) and all(map(_keeps_experts, operations[1:]))
        splits = _is_on_experts(operations[-1], rules.SplitModulelist) and all(map(_keeps_experts, operations[:-1]))
        experts = next(iter(self.inputs.values()))[0].rows
        for index, (name, like) in enumerate(shapes.items()):
            if stacks:
                yield name, LazyTensor(like.shape, like.dtype, partial(self._stacked, name))
            elif splits:  # The outputs are every expert's first part, then every expert's second.
                yield name, LazyTensor.computed(like, partial(self._part_of_expert, *divmod(index, experts)))
            else:
                yield name, LazyTensor.computed(like, partial(self._whole, name))

    def _stacked(self, name: str, start: int, stop: int) -> Tensor:
        return self._run(LazyTensor.whole, slice(start, stop))[name]

    def _part_of_expert(self, part: int, expert: int) -> Tensor:
        return list(self._run(lambda stacked: stacked.read(expert, expert + 1)).values())[part]

    def _whole(self, name: str) -> Tensor:
        return self._run(LazyTensor.whole)[name]

    def _run(self, read: Callable[[LazyTensor], Tensor], chosen: slice = slice(None)) -> dict[str, Tensor]:
        """Runs the converter on what `read` gives for the `chosen` ones of each pattern's tensors."""
        values = [(pattern, read(tensor)) for pattern, tensors in self.inputs.items() for tensor in tensors[chosen]]
        while values:  # The converter then holds the only reference, and frees each input once it has been used.
            self.converter.add_tensor(self.name, self.name, *values.pop(0))
        outputs = self.converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: output[0] if isinstance(output, list) else output for name, output in outputs.items()}


def _is_on_experts(operation: Any, kind: type) -> bool:
    return type(operation) is kind and getattr(operation, "dim", None) == 0


def _keeps_experts(operation: Any) -> bool:
    """Says whether an operation treats each index of the first dimension on its own."""
    if type(operation) is rules.Transpose:
        return not operation.check_dims and min(operation.dim0, operation.dim1) > 0
    return type(operation) in (rules.Concatenate, rules.Chunk, rules.Interleave) and operation.dim > 0
