"""Which device `--device` means. A framework is imported only where a GPU could be the answer."""

import ctypes
import logging
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec

from pixrelay.errors import StartupError, first_line
from pixrelay_predictor.spec import RunOptions

log = logging.getLogger(__name__)

_NO_DEVICE = 100  # cuInit's status


def _torch_problem(device: str) -> str | None:
    if find_spec("torch") is None:
        return "torch is not installed"
    import torch

    if not torch.cuda.is_available():
        if built_for := torch.version.cuda:
            return f"torch can't start CUDA {built_for}, for which the driver may be too old"
        return "this build of torch is for the CPU"
    if torch.device(device).index >= (count := torch.cuda.device_count()):
        return f"torch finds {count} CUDA devices here"
    try:  # a GPU that is older than this build's kernels counts as available
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return f"torch can't compute on it ({first_line(error)})"
    return None


def choose_device(
    run: RunOptions, problem_with: Callable[[str], str | None] = _torch_problem
) -> str:
    """`problem_with` says why the model's framework can't use a GPU, if it can't."""
    asked = run.device.lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", asked):
        raise StartupError(f"--device {run.device}: use auto, cpu, cuda or cuda:N")
    if asked == "cpu" or (asked, run.engine) == ("auto", "openvino"):
        return "cpu"
    if run.engine == "openvino":
        raise StartupError(f"--engine openvino runs on the CPU, not on --device {asked}")
    device = f"cuda:{int(asked.partition(':')[2] or 0)}"
    if (status := _driver_status()) == _NO_DEVICE:
        if asked == "auto":
            return "cpu"
        raise StartupError(f"--device {asked}: there are 0 CUDA devices here")
    problem = f"its driver fails to start, with status {status}" if status else problem_with(device)
    if not problem:
        return device
    if asked != "auto":
        raise StartupError(f"--device {asked}: {problem}")
    log.warning("there is a GPU, but it can't be used: %s; --device cpu silences this", problem)
    return "cpu"


def gpu_fault(device: str) -> str | None:
    """After some errors, such as a failed assertion in a kernel, every CUDA call fails for good."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    # Only torch can be asked. ONNX Runtime has no such query, and may be the GPU's only user.
    if device != "cpu" and cuda and cuda.is_initialized():
        try:
            cuda.default_stream(device).query()  # it does not wait
        except RuntimeError as error:
            return first_line(error)
    return None


def _driver_status() -> int:
    try:
        return int(ctypes.CDLL("libcuda.so.1").cuInit(0))
    except (OSError, AttributeError):
        return _NO_DEVICE
