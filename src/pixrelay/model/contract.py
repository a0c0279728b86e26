"""A model's input and output specs, and the checks that enforce them."""

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pixrelay.errors import BadInputError, ModelError, quoted
from pixrelay.tensors import DTYPES, FLOATS, Array, Tensors, cast, datatype_of


@dataclass(frozen=True)
class TensorSpec:
    """The dtype and shape of one input or output.

    `dtype` is a protocol name (`"FP32"`) or numpy's (`"float32"`). In `shape`, -1 is any size.
    An enforced dtype admits only itself and floats of another width; an unenforced one admits
    whatever converts without changing a value. An unenforced shape is not checked. A spec
    without a name is called `input-N` or `output-N` by its position.
    """

    dtype: str
    shape: Sequence[int]
    _: KW_ONLY
    name: str = ""
    enforce_dtype: bool = True
    enforce_shape: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _datatype_named(self.dtype))
        object.__setattr__(self, "shape", tuple(map(operator.index, self.shape)))
        if any(size < -1 for size in self.shape):
            raise ValueError(f"shape {list(self.shape)}: a size is 0 or more, or -1 for any")

    @classmethod
    def from_sample(cls, sample: ArrayLike, **fields: Any) -> Self:
        """The spec of an example batch: its dtype and shape, with any number of rows."""
        array = np.asarray(sample)
        shape = (-1, *array.shape[1:]) if array.ndim else ()
        return cls(**{"dtype": array.dtype, "shape": shape, **fields})

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def _datatype_named(dtype: Any) -> str:
    if isinstance(dtype, str) or str(dtype).startswith("torch."):
        dtype = str(dtype).removeprefix("torch.").removeprefix("TYPE_")  # the latter is Triton's
        if (name := str(dtype).upper()) in DTYPES:
            return name
        if dtype.lower() in ("float", "int"):  # numpy and torch disagree
            raise ValueError(f"dtype {dtype!r} has no fixed width; write {dtype}32 or {dtype}64")
        dtype = "bytes" if dtype.lower() == "string" else dtype.lower()
    try:
        sample = np.empty(0, "none" if dtype is None else dtype)
        return "BYTES" if sample.dtype.kind in "SU" else datatype_of(sample)
    except (TypeError, BadInputError):
        raise ValueError(f"unknown dtype {dtype!r}; use one of {', '.join(DTYPES)}") from None


def with_names(specs: Sequence[TensorSpec], role: str) -> tuple[TensorSpec, ...]:
    return tuple(replace(s, name=s.name or f"{role}-{index}") for index, s in enumerate(specs))


def own_output_names(served: Sequence[TensorSpec], own: Sequence[str]) -> dict[str, str]:
    """Maps each served output's name to the model's own name for it."""
    wanted = [spec.name for spec in served] or own
    numbered = [f"output-{name.rpartition('__')[2]}" for name in wanted if "__" in name]
    if len({*numbered} & {*own}) == len(wanted):  # Triton names a position, as in OUTPUT__1
        return dict(zip(wanted, numbered, strict=True))
    by_position = len(own) == len(wanted) and not set(wanted) <= set(own)
    return dict(zip(wanted, own if by_position else wanted, strict=True))


def conform(array: Array, spec: TensorSpec) -> Array:
    """`array` in the spec's dtype, or an error with what was expected and what came."""
    datatype = datatype_of(array)
    wrong_dtype = datatype != spec.dtype and not {datatype, spec.dtype} <= FLOATS
    wrong_shape = array.ndim != len(spec.shape) or any(
        wanted not in (-1, size) for wanted, size in zip(spec.shape, array.shape, strict=True)
    )
    if (wrong_dtype and spec.enforce_dtype) or (wrong_shape and spec.enforce_shape):
        raise BadInputError(f"expected {spec}, got {datatype} {list(array.shape)}")
    return cast(array, spec.dtype)


def conform_inputs(inputs: Tensors, specs: Sequence[TensorSpec]) -> Tensors:
    """The inputs in the model's names, order and dtypes. A model with no specs takes anything."""
    if not specs:
        return inputs
    if len(inputs) == len(specs) == 1:  # a lone input goes by any name
        inputs = {specs[0].name: next(iter(inputs.values()))}
    try:
        return _conform_all(inputs, specs)
    except BadInputError as error:
        raise BadInputError(f"input {error}") from None


def conform_outputs(outputs: Tensors, specs: Sequence[TensorSpec]) -> Tensors:
    try:
        return _conform_all(outputs, specs) if specs else outputs
    except BadInputError as error:
        raise ModelError(f"the model broke its contract: output {error}") from None


def _conform_all(tensors: Tensors, specs: Sequence[TensorSpec]) -> Tensors:
    names = [spec.name for spec in specs]
    if tensors.keys() != set(names):
        raise BadInputError(f"names: expected {names}, got {quoted(list(tensors), 200)}")
    conformed = {}
    for spec in specs:
        try:
            conformed[spec.name] = conform(tensors[spec.name], spec)
        except BadInputError as error:
            raise error.at(repr(spec.name)) from None
    return conformed
