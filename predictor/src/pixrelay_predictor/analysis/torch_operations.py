"""Runs a module and reports each ATen operation, also in exported programs and TorchScript."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pixrelay_predictor.engines.torch_engine import named_outputs

log = logging.getLogger(__name__)

LAYER = re.compile(r"conv(?!ert)|linear$|mm$|matmul")  # the names of convolutions and dense layers


@dataclass(frozen=True)
class Operation:
    name: str  # ATen's, such as "_softmax"
    arguments: dict[str, Any]
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


class StopRun(Exception):
    """Ends a run early."""


class TensorSet:
    """A set of tensors that keeps none of them alive. A view counts as its base."""

    def __init__(self) -> None:
        self._addresses: set[int] = set()

    def set(self, tensors: Sequence[torch.Tensor], marked: bool) -> None:
        """Call this for every new tensor, as it may reuse the address of one that was freed."""
        update = self._addresses.update if marked else self._addresses.difference_update
        update(map(_address, tensors))

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return _address(tensor) in self._addresses


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def watch(
    module: torch.nn.Module, inputs: Sequence[Any], notice: Callable[[Operation], None]
) -> dict[str, Any]:
    """Returns the outputs, or {} if the run raised, which is expected with unusual inputs."""
    try:
        with torch.no_grad(), _Watcher(notice):
            return named_outputs(module(*inputs))
    except Exception:
        log.debug("a watched run ended early", exc_info=True)
        return {}


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, notice: Callable[[Operation], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._notice = notice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        names = [each.name for each in func._schema.arguments] if hasattr(func, "_schema") else []
        name, arguments = func.__name__.partition(".")[0], dict(zip(names, args, strict=False))
        inputs, outputs = [*_tensors([args, [*kwargs.values()]])], [*_tensors(result)]
        self._notice(Operation(name, arguments | kwargs, inputs, outputs))
        return result


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
