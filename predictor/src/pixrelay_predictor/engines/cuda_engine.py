"""Runs a module on an NVIDIA GPU.

Each lane has a CUDA stream of its own, so one batch's copies overlap another's compute.
"""

import gc
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from pixrelay.tensors import DTYPES, Array, Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.torch_engine import autocast, named_outputs, to_array, to_tensor


class CudaEngine(Engine):
    lanes = 2  # one computes while the other copies
    lanes_take_turns = True

    def __init__(self, module: torch.nn.Module, device: str, precision: str = "FP32") -> None:
        self.device = torch.device(device)
        self.module = module.to(self.device)
        self.precision = precision
        self._lane = threading.local()
        torch.cuda.synchronize(self.device)  # the weights arrive on the default stream

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        forbid_tf32()  # each time, as another model's code may have allowed it since
        if not hasattr(self._lane, "stream"):
            self._lane.stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(self._lane.stream),
            torch.inference_mode(),
            autocast("cuda", self.precision),
        ):
            results = named_outputs(self.module(*map(self._upload, inputs.values())))
            staged = {name: _download(value) for name, value in results.items()}
            # A blocking event puts this thread to sleep, where waiting for the stream would spin.
            done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            done.record()
            done.synchronize()
            # Copied, so that a slow reader holds no pinned memory.
            return {name: np.array(to_array(value)) for name, value in staged.items()}

    def close(self) -> None:
        """Empties torch's cache, whose blocks are tied to streams that no other model uses."""
        self.module = torch.nn.Module()
        gc.collect()  # a module's parts may refer to each other
        with suppress(RuntimeError):  # the context has failed, which liveness reports
            torch.cuda.empty_cache()

    def _upload(self, array: Array) -> Any:
        if array.dtype == DTYPES["BYTES"]:
            return array
        # torch pools pinned blocks, and reuses one only after the copy out of it has finished.
        dtype = to_tensor(np.empty(0, array.dtype)).dtype
        pinned = torch.empty(array.shape, dtype=dtype, pin_memory=True)
        np.copyto(to_array(pinned), array)
        return pinned.to(self.device, non_blocking=True)


def forbid_tf32() -> None:
    """TF32 rounds FP32 to ten bits. torch has an old and a new set of flags, which must agree."""
    backends: Any = torch.backends
    backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = False
    for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
        backend.fp32_precision = "ieee"


def _download(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    pinned = torch.empty(value.shape, dtype=value.dtype, pin_memory=True)
    return pinned.copy_(value, non_blocking=True)
