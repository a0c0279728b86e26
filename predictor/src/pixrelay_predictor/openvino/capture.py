"""Records a torch module's computation as an OpenVINO graph."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import openvino as ov
import torch
from torch.export import Dim, ShapesCollection
from torch.overrides import TorchFunctionMode

from pixrelay.tensors import Tensors
from pixrelay_predictor.engines.torch_engine import named_outputs, to_tensor
from pixrelay_predictor.pytorch.jit import restore_jit

_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
_SELECTS = {"nonzero", "argwhere", "masked_select", "unique", "nms"}
_OUTSIDE = {"time", "posix", "io", "_io", "_socket", "random"}
_HARMLESS = {"fspath", "getpid", "write", "flush", "perf_counter"}  # printing and timing, mostly


class _ValueReads(TorchFunctionMode):
    """Notices Python code that reads tensor values, whose result a graph would freeze or skip."""

    noticed = False
    selects = False  # a size depends on tensor values, and Python may read that size

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        self.noticed |= name in _READS  # don't raise, as the model could catch that
        self.selects |= name in _SELECTS or (name, len(args)) == ("where", 1)
        if name == "__getitem__":
            indexes = args[1] if isinstance(args[1], tuple) else args[1:]
            self.selects |= any(getattr(index, "dtype", None) is torch.bool for index in indexes)
        return func(*args, **(kwargs or {}))


class _Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = False

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(named_outputs(self.module(*inputs)).values())


def reads_values(module: torch.nn.Module, example: Tensors, *, or_selects: bool) -> bool:
    with torch.no_grad(), _ValueReads() as reads:
        module(*_arguments(example))
    return bool(reads.noticed or (or_selects and reads.selects))


def has_script(module: torch.nn.Module) -> bool:
    return any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())


def capture(
    module: torch.nn.Module, example: Tensors, shapes: Sequence[Sequence[int]], *, trace: bool
) -> ov.Model:
    """A graph for inputs of `shapes`, in which -1 is any size. It is not checked here."""
    inputs = _arguments(example)
    signature = [
        (ov.PartialShape(list(shape)), ov.Type(array.dtype))
        for shape, array in zip(shapes, example.values(), strict=True)
    ]
    with torch.no_grad(), _quiet():
        if trace or has_script(module):  # torch.export refuses TorchScript
            traced = restore_jit().trace(_Flat(module), inputs, check_trace=False)
            return ov.convert_model(traced, example_input=inputs, input=signature)
        return ov.convert_model(_export(module, inputs, shapes), input=signature)


def _export(
    module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], shapes: Sequence[Sequence[int]]
) -> torch.export.ExportedProgram:
    free = ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, shape in zip(inputs, shapes, strict=True):
        free[tensor] = {axis: Dim.AUTO for axis, size in enumerate(shape) if size == -1}
    program = torch.export.export(_Flat(module), inputs, dynamic_shapes=free, strict=False)
    program.example_inputs = None  # from these, torch 2.9 writes a check that fails on *inputs
    # With an empty table this only rewrites in-place operations, which OpenVINO may get wrong.
    functional: torch.export.ExportedProgram = program.run_decompositions({})
    return functional


def outside_calls(module: torch.nn.Module, example: Tensors) -> list[str]:
    """The module's calls to the clock, files, sockets or `random`, which a graph would drop."""
    calls: list[str] = []

    def notice(_: object, event: str, function: Any) -> None:
        if event == "c_call":
            owner = function.__module__ or type(function.__self__).__module__
            if owner in _OUTSIDE and function.__name__ not in _HARMLESS:
                calls.append(function.__name__)

    inputs, profiler = _arguments(example), sys.getprofile()
    with torch.no_grad():
        sys.setprofile(notice)
        try:
            module(*inputs)
        finally:
            sys.setprofile(profiler)
    return calls


def _arguments(example: Tensors) -> tuple[torch.Tensor, ...]:
    return tuple(to_tensor(array.copy()) for array in example.values())  # a model may write to them


@contextmanager
def _quiet() -> Iterator[None]:
    """Both libraries warn about much that is harmless. The comparison with torch is what counts."""
    root = logging.getLogger()
    level, filters = root.level, root.filters[:]
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:  # convert_model mutes the root logger, and leaves it so when it fails
        root.setLevel(level)
        root.filters = filters
