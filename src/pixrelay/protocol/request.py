"""An inference request, whichever protocol it came by."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pixrelay.errors import BadInputError, quoted
from pixrelay.tensors import Tensors


@dataclass(frozen=True, slots=True)
class RequestedOutput:
    binary: bool | None = None  # None: as the request says
    classes: int = 0  # above 0: Triton's top-k strings in place of the tensor

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(flag(parameters, "binary_data"), count(parameters, "classification") or 0)


@dataclass(slots=True)
class InferRequest:
    inputs: Tensors
    outputs: dict[str, RequestedOutput] = field(default_factory=dict)  # empty: all
    id: str = ""
    binary: bool = False  # reply with raw bytes
    timeout: float | None = None  # seconds

    def wants_binary(self, output: str) -> bool:
        own = self.outputs[output].binary if output in self.outputs else None
        return self.binary if own is None else own


def flag(parameters: Mapping[str, Any], name: str) -> bool | None:
    value = parameters.get(name)
    if value is None or isinstance(value, bool):
        return value
    raise BadInputError(f"parameter {name}: expected true or false, got {quoted(value)}")


def count(parameters: Mapping[str, Any], name: str) -> int | None:
    value = parameters.get(name)
    if value is None or (type(value) is int and value >= 0):
        return value
    raise BadInputError(f"parameter {name}: expected a whole number, got {quoted(value)}")


def timeout_of(parameters: Mapping[str, Any]) -> float | None:
    """Triton's `timeout` parameter is in microseconds, and 0 means none."""
    microseconds = count(parameters, "timeout")
    return microseconds / 1e6 if microseconds else None
