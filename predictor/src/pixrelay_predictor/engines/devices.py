"""Which device `--device` means. torch is imported only where a GPU could be the answer."""

import ctypes
import re
from importlib.util import find_spec

from pixrelay.errors import StartupError
from pixrelay.settings import ModelSettings


def choose_device(settings: ModelSettings) -> str:
    device = settings.device.lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise StartupError(f"--device {settings.device}: use auto, cpu, cuda or cuda:N")
    if device == "cpu":
        return device
    if device == "auto":
        return "cuda:0" if settings.engine != "openvino" and _gpu_count() else "cpu"
    if settings.engine == "openvino":
        raise StartupError(f"--engine openvino runs on the CPU, not on --device {device}")
    index, count = int(device.partition(":")[2] or 0), _gpu_count()
    if index >= count:
        raise StartupError(f"--device {device}: torch finds {count} CUDA devices here")
    return f"cuda:{index}"


def _gpu_count() -> int:
    try:
        has_gpu = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except (OSError, AttributeError):
        return 0
    if not has_gpu or find_spec("torch") is None:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
