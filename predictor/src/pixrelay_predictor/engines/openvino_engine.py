"""Runs an OpenVINO graph on the CPU, without torch.

The graph is first compiled with a single-threaded stream for each lane, for the best throughput.
`tune` then compiles further copies in the background, while the model already serves: one that
gives a lone request every core, or one for each lane if the graph is "light" (very quick to run).

A lean engine is one copy with no stream, for which OpenVINO starts no thread. It is never tuned.
"""

import logging
import mmap
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import openvino as ov

from pixrelay.errors import first_line
from pixrelay.process import malloc
from pixrelay.process.cpus import cpu_count
from pixrelay.tensors import Array, Tensors
from pixrelay_predictor.engines import Engine

log = logging.getLogger(__name__)

_PRECISIONS = {"FP32": "f32", "FP16": "f16", "BF16": "bf16"}
# For a run shorter than this, waking another thread costs more than it saves.
_LIGHT_SECONDS = 0.002
_INSTANT_SECONDS = 0.0003
# With dynamic shapes, OpenVINO makes kernels for each new size, and would keep 5,000 of each kind.
_CACHED_KERNELS = 100
_PREAMBLES = ("Exception from", "Check '", "Loading input model")


@cache
def core() -> ov.Core:
    return ov.Core()


def gist(error: Exception) -> str:
    """The line of an OpenVINO error that gives the cause, without the C++ source locations."""
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip()]
    telling = [line for line in lines if "No conversion rule" in line]
    telling += [line for line in lines if not (line.startswith(_PREAMBLES) or line.endswith(":"))]
    return (telling or lines or [type(error).__name__])[0][:200]


def _shareable(array: Array) -> Array:
    """Marks a request's read-only buffer writable, or OpenVINO would copy it just to read it."""
    if not (array.flags.c_contiguous and array.flags.aligned):
        return array.copy()
    interface = array.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


class _Requests:
    """A pool with one infer request for each of `compiled`. A thread borrows one for each run."""

    def __init__(self, compiled: Sequence[ov.CompiledModel], outputs: Sequence[str]) -> None:
        self.has_run = False
        self._outputs = outputs
        self._idle: SimpleQueue[ov.InferRequest] = SimpleQueue()
        for model in compiled:
            self._idle.put(model.create_infer_request())

    def run(self, inputs: Tensors) -> Tensors:
        self.has_run = True
        arrays = [_shareable(array) for array in inputs.values()]
        request = self._idle.get()
        try:
            for index, array in enumerate(arrays):
                request.set_input_tensor(index, ov.Tensor(array, shared_memory=True))
            results = request.infer()  # the outputs are copies
            return dict(zip(self._outputs, results.to_tuple(), strict=True))
        finally:
            self._idle.put(request)


class OpenVinoEngine(Engine):
    def __init__(
        self,
        graph: ov.Model,
        outputs: Sequence[str],
        precision: str,
        weights: mmap.mmap | None,
        *,
        is_lean: bool = False,
        most_copies: int | None = None,
    ) -> None:
        """`most_copies` limits the sets of activations in memory, for a graph where they are large.

        Each lane keeps one set, and so does the copy for lone requests. With fewer lanes than
        cores, the lanes share all the cores.
        """
        self._weights = weights  # the graph points into this mapping, so it must stay open
        self.lanes = 1 if is_lean else max(1, min(cpu_count(), (most_copies or sys.maxsize) - 1))
        self._is_lean = is_lean
        self._instant = False
        self._graph = graph
        self._outputs = outputs
        self._precision = precision
        compiled = self._compile(streams=0 if is_lean else self.lanes, threads=cpu_count())
        self._shared = self._alone = _Requests([compiled] * self.lanes, outputs)
        asked = getattr(ov.Type, _PRECISIONS[precision])
        self.has_its_precision = compiled.get_property("INFERENCE_PRECISION_HINT") == asked

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        return (self._alone if alone else self._shared).run(inputs)

    def is_instant(self) -> bool:
        return self._instant

    def serve_only_lone_requests(self) -> None:
        """Frees the multi-stream copy, once another engine handles concurrent requests."""
        self._shared = self._alone

    def tune(
        self, sample: Tensors, then: Callable[[], None] | None = None
    ) -> threading.Thread | None:
        """Starts tuning in a thread, which ends by calling `then` unless the graph is light."""
        if self._is_lean:
            # A dynamic graph repacks its weights on its first run. Run it now, so that the RSS that
            # is measured after the load includes them.
            if self._graph.is_dynamic() and not self._shared.has_run:
                self._shared.run(sample)
            self._give_memory_back()
            return None
        # No daemon: a process that exits in the middle of a compilation crashes.
        thread = threading.Thread(None, self._tune, "tune", (sample, then), daemon=False)
        thread.start()
        return thread

    def _tune(self, sample: Tensors, then: Callable[[], None] | None) -> None:
        try:
            light = self.runs_within(_LIGHT_SECONDS, sample)
            if self.lanes > 1:
                self._specialize(sample, light)
            if light and self._takes_fixed_time():
                self._instant = self.runs_within(_INSTANT_SECONDS, sample)
            if then and not light:
                then()
        except RuntimeError as error:
            log.warning("the model serves without further tuning: %s", first_line(error))
        self._give_memory_back()

    def _give_memory_back(self) -> None:
        # Compiling repacked the weights. Any page that is still needed comes back from the file.
        if self._weights is not None:
            self._weights.madvise(mmap.MADV_DONTNEED)
        malloc.trim()

    def _specialize(self, sample: Tensors, light: bool) -> None:
        # With one stream or none, OpenVINO runs in the caller's thread, which saves a hand-over.
        if light:
            copies = [self._compile(streams=0, threads=1) for _ in range(self.lanes)]
            requests = _Requests(copies, self._outputs)
            for _ in copies:  # the pool rotates, so this warms up every copy
                requests.run(sample)
            self._shared = self._alone = requests
        else:
            wide = _Requests([self._compile(streams=1, threads=cpu_count())], self._outputs)
            wide.run(sample)
            self._alone = wide

    def _takes_fixed_time(self) -> bool:
        branches = any(op.get_type_name() in ("Loop", "If") for op in self._graph.get_ops())
        return not (branches or self._graph.is_dynamic())

    def runs_within(self, seconds: float, sample: Tensors) -> bool:
        # The best of a few runs, because the rest of start-up competes for the cores.
        deadline = time.perf_counter() + max(20 * _LIGHT_SECONDS, 4 * seconds)
        while (started := time.perf_counter()) < deadline:
            self._shared.run(sample)
            if time.perf_counter() - started < seconds:
                return True
        return False

    def _compile(self, *, streams: int, threads: int) -> ov.CompiledModel:
        options = {
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # cpu_count counts logical cores
            "ENABLE_CPU_PINNING": False,  # every pod on a node would pin to the same cores
            "INFERENCE_PRECISION_HINT": _PRECISIONS[self._precision],  # unset, it may pick BF16
        }
        shapes = [port.get_partial_shape() for port in self._graph.inputs]
        if any(size.is_dynamic for shape in shapes for size in [*shape][1:]):
            options["CPU_RUNTIME_CACHE_CAPACITY"] = str(_CACHED_KERNELS)
        return core().compile_model(self._graph, "CPU", options)
