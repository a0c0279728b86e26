"""Converts a torch module to OpenVINO, and refuses any result that might answer differently."""

import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import openvino as ov
import torch
from torch.overrides import TorchFunctionMode

from pixrelay.contract import TensorSpec
from pixrelay.tensors import DTYPES, Tensors
from pixrelay_predictor.cache import installed
from pixrelay_predictor.conversions import Conversion, inexact_input
from pixrelay_predictor.eager import Eager
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.engines.torch_engine import named_outputs, to_tensor
from pixrelay_predictor.probing import Trial, among_others, attempt, difference

_LIBRARIES = ("pixrelay", "openvino", "torch", "torchvision", "timm", "transformers")
_UNSUPPORTED = {"FP64", "FP16", "BF16", "BYTES"}
_OUTSIDE = {"time", "posix", "io", "_io", "_socket", "random"}
_HARMLESS = {"fspath", "getpid", "write", "flush", "perf_counter"}  # printing and timing, mostly
_LARGE_ROW = 3 * 96 * 96  # elements: enough work in one row to keep a core's vector units full
_CACHED_WEIGHTS = 4_000_000  # elements that a processor's last cache holds from row to row


class NotConvertibleError(Exception):
    pass


class _Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(named_outputs(self.module(*inputs)).values())


class _ValueWatch(TorchFunctionMode):
    """Notices Python reading a tensor's values. A trace would freeze whatever it does with them."""

    _READS = frozenset(
        {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
        | {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
    )
    read: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in self._READS:
            self.read = name
        return func(*args, **(kwargs or {}))


@contextmanager
def _outside_calls() -> Iterator[list[str]]:
    """Notices Python using the clock, files, sockets or chance. A trace would drop all that."""
    calls: list[str] = []

    def notice(_: object, event: str, function: Any) -> None:
        if event == "c_call":
            owner = function.__module__ or type(function.__self__).__module__
            if owner in _OUTSIDE and function.__name__ not in _HARMLESS:
                calls.append(function.__name__)

    profiler = sys.getprofile()
    sys.setprofile(notice)
    try:
        yield calls
    finally:
        sys.setprofile(profiler)


def convert(eager: Eager, *, asked: bool) -> tuple[Conversion, OpenVinoEngine]:
    """The conversion and its FP32 engine. `asked` says that the user chose OpenVINO."""
    _check_contract(eager, asked)
    behaviour, fixed_rows = eager.behaviour, eager.model.fixed_rows
    by_row = behaviour.batches and _has_large_rows(eager.info.inputs)
    example = behaviour.trials[0 if by_row else -1].inputs
    if fixed_rows and fixed_rows > 1:
        example = among_others(behaviour.trials[0].inputs, fixed_rows)
    elif fixed_rows:
        example = behaviour.trials[0].inputs
    try:
        graph = _trace(eager, example, asked)
        if not asked and any(op.get_type_name().endswith("DFT") for op in graph.get_ops()):
            raise NotConvertibleError("its Fourier transform would be quadratic at most lengths")
        if by_row and not fixed_rows and _dense_weights(graph) < _CACHED_WEIGHTS:
            # Row by row is as fast as a batch then, in less memory, and never meets a new shape.
            graph.reshape({i: [1, *spec.shape[1:]] for i, spec in enumerate(eager.info.inputs)})
        conversion = Conversion(
            graph,
            eager.model.stated,
            eager.info.inputs,
            behaviour.outputs,
            sample_shapes=tuple(array.shape for array in example.values()),
            batches=behaviour.batches,
            made_with=installed(_LIBRARIES),
        )
        engine = conversion.compile()
        for trial in _parity_trials(eager, conversion):
            got = conversion.for_any_rows(engine).run(trial.inputs, alone=False)
            if problem := difference(got, trial.outputs):
                shapes = [list(array.shape) for array in trial.inputs.values()]
                raise NotConvertibleError(f"it disagrees with torch on {shapes}: {problem}")
    except NotConvertibleError:
        raise
    except Exception as error:  # tracing runs the user's code
        raise NotConvertibleError(f"it does not convert: {_gist(error)}") from error
    return conversion, engine


def _check_contract(eager: Eager, asked: bool) -> None:
    inputs, outputs = eager.info.inputs, eager.behaviour.outputs
    if not outputs:
        raise NotConvertibleError("its outputs vary in number")
    for spec in (*inputs, *outputs):
        if spec.dtype in _UNSUPPORTED:
            raise NotConvertibleError(f"{spec.name} is {spec.dtype}, which it would not keep exact")
    for spec in inputs:
        if not spec.enforce_shape:
            raise NotConvertibleError(f"the shape of {spec.name} is not enforced")
    if not asked and (risk := inexact_input(eager.info)):
        raise NotConvertibleError(f"{risk.name} is {risk.dtype}, which it handles differently")


def _trace(eager: Eager, example: Tensors, asked: bool) -> ov.Model:
    module = _Flat(eager.model.module).eval()

    def arguments() -> tuple[torch.Tensor, ...]:
        return tuple(to_tensor(array.copy()) for array in example.values())

    with torch.no_grad(), _ValueWatch() as watch, _outside_calls() as calls:
        module(*arguments())
    if watch.read:
        raise NotConvertibleError(f"its Python code reads tensor values (by {watch.read})")
    if calls and not asked:
        raise NotConvertibleError(f"its Python code does more than compute (it calls {calls[0]})")
    signature = [
        (
            ov.PartialShape(
                list(example[spec.name].shape if eager.model.fixed_rows else spec.shape)
            ),
            ov.Type(DTYPES[spec.dtype]),
        )
        for spec in eager.info.inputs
    ]
    with torch.no_grad(), _quiet():
        traced = torch.jit.trace(module, arguments(), check_trace=False)  # type: ignore[no-untyped-call]
        graph: ov.Model = ov.convert_model(traced, example_input=arguments(), input=signature)
    if len(graph.inputs) != len(signature):
        raise NotConvertibleError("it leaves an input unused")
    return graph


def _parity_trials(eager: Eager, conversion: Conversion) -> Iterator[Trial]:
    yield from eager.behaviour.trials
    if conversion.batches and not conversion.fixed_rows and (eager.model.max_rows or 8) >= 8:
        yield attempt(eager.engine(), among_others(eager.behaviour.trials[0].inputs, 8))


def _has_large_rows(specs: tuple[TensorSpec, ...]) -> bool:
    rows = [spec.shape[1:] for spec in specs]
    return all(-1 not in row for row in rows) and sum(map(math.prod, rows)) >= _LARGE_ROW


def _dense_weights(graph: ov.Model) -> int:
    """How many weights are used once for each row. A batch shares the cost of fetching them."""
    return sum(
        math.prod(weights.to_shape())
        for node in graph.get_ops()
        if node.get_type_name() == "MatMul"
        and node.get_output_partial_shape(0).rank == 2
        and (weights := node.input(1).get_partial_shape()).is_static
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """The tracer warns about every check of a shape. The comparison with torch is what counts."""
    root = logging.getLogger()
    level, filters = root.level, root.filters[:]
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:  # convert_model mutes the root logger, and leaves it so when it fails
        root.setLevel(level)
        root.filters = filters


def _gist(error: Exception) -> str:
    """OpenVINO's errors open with lines of C++ source locations."""
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip()]
    telling = [line for line in lines if "No conversion rule" in line]
    telling += [line for line in lines if not line.startswith(("Exception from", "Check '"))]
    return (telling or lines or [type(error).__name__])[0][:200]
