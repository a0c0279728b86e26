"""Which device `--device` means. torch is imported only where a GPU could be the answer."""

import ctypes
import logging
import re
import sys
from importlib.util import find_spec

from pixrelay.errors import StartupError, first_line
from pixrelay_predictor.spec import RunOptions

log = logging.getLogger(__name__)

_NO_DEVICE = 100  # cuInit's status


def choose_device(run: RunOptions) -> str:
    device = run.device.lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise StartupError(f"--device {run.device}: use auto, cpu, cuda or cuda:N")
    if device == "cpu":
        return device
    if device == "auto":
        return "cuda:0" if run.engine != "openvino" and _gpu_count() else "cpu"
    if run.engine == "openvino":
        raise StartupError(f"--engine openvino runs on the CPU, not on --device {device}")
    index, count = int(device.partition(":")[2] or 0), _gpu_count()
    if index >= count:
        raise StartupError(f"--device {device}: torch finds {count} CUDA devices here")
    return f"cuda:{index}"


def gpu_fault(device: str) -> str | None:
    """After some errors, such as a failed assertion in a kernel, every CUDA call fails for good."""
    if device != "cpu":
        try:
            sys.modules["torch"].cuda.default_stream(device).query()  # it does not wait
        except RuntimeError as error:
            return first_line(error)
    return None


def _gpu_count() -> int:
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except (OSError, AttributeError):
        return 0
    if status == _NO_DEVICE:
        return 0
    if status:
        reason = f"its driver fails to start, with status {status}"
    elif find_spec("torch") is None:
        reason = "torch is not installed"
    else:
        import torch

        if torch.cuda.is_available():
            return torch.cuda.device_count()
        reason = "this build of torch is for the CPU"
        if built_for := torch.version.cuda:
            reason = f"torch can't start CUDA {built_for}, for which the driver may be too old"
    log.warning("there is a GPU, but it can't be used: %s; --device cpu silences this", reason)
    return 0
