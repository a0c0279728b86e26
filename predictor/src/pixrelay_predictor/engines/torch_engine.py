"""Runs a module in PyTorch on the CPU, and converts between arrays and tensors."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from pixrelay.errors import ModelError
from pixrelay.process.cpus import cpu_count
from pixrelay.tensors import DTYPES, Array, Tensors, encoded
from pixrelay_predictor.engines import Engine

_AUTOCAST = {"FP16": torch.float16, "BF16": torch.bfloat16}


class TorchEngine(Engine):
    def __init__(self, module: torch.nn.Module, precision: str = "FP32") -> None:
        self.module = module
        self.precision = precision
        self.lanes = cpu_count()

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        # OpenMP keeps this count for each thread, so every lane has its own.
        threads = self.lanes if alone else 1
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        # Copies both ways: a model may write to its inputs, or return a buffer that it reuses.
        arguments = [to_tensor(np.array(array, order="C")) for array in inputs.values()]
        with torch.inference_mode(), autocast("cpu", self.precision):
            outputs = named_outputs(self.module(*arguments))
            return {name: np.array(to_array(value), order="C") for name, value in outputs.items()}


def autocast(device: str, precision: str) -> AbstractContextManager[Any]:
    if precision == "FP32":
        return nullcontext()
    # torch 2.9 and 2.10 share the autocast cache between threads, and so between CUDA streams.
    return torch.autocast(device, _AUTOCAST[precision], cache_enabled=device == "cpu")


def to_tensor(array: Array) -> Any:
    """Shares the array's memory. torch has no strings, so BYTES stay an array."""
    if array.dtype == DTYPES["BYTES"]:
        return array
    if array.dtype == DTYPES["BF16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        if value.dtype is torch.bfloat16:
            return value.view(torch.int16).numpy(force=True).view(DTYPES["BF16"])
        return value.numpy(force=True)
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise ModelError(f"the model returned {type(value).__name__} where a tensor belongs")
    return encoded(array)


def named_outputs(result: Any) -> dict[str, Any]:
    """A dict's values under its keys, and anything else as `output-N`. None is left out."""
    if not isinstance(result, Mapping):
        return {f"output-{index}": leaf for index, (_, leaf) in enumerate(_leaves("", result))}
    return {name: leaf for key, value in result.items() for name, leaf in _leaves(str(key), value)}


def _leaves(path: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, list | tuple) and not all(isinstance(v, str | bytes) for v in value):
        children = list(enumerate(value))
    else:
        return [] if value is None else [(path, value)]
    return [leaf for key, child in children for leaf in _leaves(f"{path}.{key}", child)]
