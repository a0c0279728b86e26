"""Runs an ONNX file on ONNX Runtime, on the CPU or on an NVIDIA GPU."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import onnxruntime as ort

from pixrelay.errors import BadInputError
from pixrelay.process.cpus import cpu_count
from pixrelay.tensors import Array, Tensors, encoded
from pixrelay_predictor.engines import Engine

CUDA = "CUDAExecutionProvider"
_FATAL = 4  # log only fatal errors, as the others are raised and would be reported twice
# The status, a C++ source location with its function, and an assertion.
_PREAMBLES = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(cc|h):\d+ [^(\n]*\((?:[^()]|\([^()]*\))*\)( const)?( \[with .*?\])? |\S+\.(cc|h):\d+ "
)


class OnnxRuntimeError(RuntimeError):
    """ONNX Runtime's own errors share no base class."""

    def __init__(self, error: Exception | str) -> None:
        super().__init__(" ".join(_PREAMBLES.sub("", str(error)).split())[:300])


class OnnxRuntimeEngine(Engine):
    """Concurrent batches share a single-threaded session. A lone batch uses a second one."""

    def __init__(
        self,
        model: str | bytes,
        outputs: Iterable[str] = (),
        device: str = "cpu",
        *,
        is_lean: bool = False,
    ) -> None:
        """`model` is a path, or the content of a file. Without `outputs`, it gives them all.

        A lean engine has only the single-threaded session, so it needs half the memory and no pool.
        """
        self.lanes = cpu_count() if device == "cpu" else 1
        self._model = model
        self._has_one_session = is_lean or self.lanes == 1
        self._wide = _session(model, threads=1 if is_lean else cpu_count(), device=device)
        self._inputs = [each.name for each in self._wide.get_inputs()]
        self._outputs = [*outputs] or [each.name for each in self._wide.get_outputs()]

    @cached_property
    def _narrow(self) -> ort.InferenceSession:
        return self._wide if self._has_one_session else _session(self._model, threads=1)

    def prepare_lanes(self) -> None:
        """Creates the single-threaded session, which serving needs and trials don't."""
        _ = self._narrow

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        session = self._wide if alone else self._narrow
        feed = dict(zip(self._inputs, map(_readable, inputs.values()), strict=True))
        try:
            arrays = session.run(self._outputs, feed)
        except Exception as error:
            raise OnnxRuntimeError(error) from None
        arrays = [encoded(array) if array.dtype == object else array for array in arrays]
        return dict(zip(self._outputs, arrays, strict=True))


def _readable(array: Array) -> Array:
    """Decodes strings, since ONNX Runtime would read the repr of a bytes object as its text."""
    if array.dtype != object:
        return np.require(array, requirements=("C_CONTIGUOUS", "ALIGNED"))
    try:
        texts = [item.decode() for item in array.flat]
    except UnicodeDecodeError:
        raise BadInputError("an ONNX model's strings must be UTF-8") from None
    return np.array(texts, object).reshape(array.shape)


def has_cuda_provider() -> bool:
    return CUDA in ort.get_available_providers()


def _session(model: str | bytes, *, threads: int, device: str = "cpu") -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads  # once this is set, it pins no thread to a core
    options.log_severity_level = _FATAL
    options.enable_mem_pattern = False  # it would keep a plan for every shape that it meets
    # Idle threads would spin, on cores that the transformer and other pods need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Without VNNI, its quickest 8-bit products overflow.
    options.add_session_config_entry("session.x64quantprecision", "1")
    providers: list[object] = ["CPUExecutionProvider"]
    if device != "cpu":
        ort.preload_dlls()  # CUDA and cuDNN, where pip installed them
        # TF32 rounds FP32 to ten bits.
        providers.insert(0, (CUDA, {"device_id": int(device.partition(":")[2]), "use_tf32": 0}))
    try:
        session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    except Exception as error:
        raise OnnxRuntimeError(error) from None
    if device != "cpu" and CUDA not in session.get_providers():  # it falls back to the CPU
        raise OnnxRuntimeError("its CUDA provider does not start")
    return session
