"""The packages that an install may lack, and how to get each."""

from importlib import import_module
from types import ModuleType

from pixrelay.errors import StartupError

_INSTALLED_BY = {
    "pixrelay_predictor": ". ./predictor",
    "pixrelay_transformer": ". ./transformer",
    "opentelemetry": "'.[tracing]'",
    "obstore": "'.[bulk]'",
    "pyarrow": "'.[bulk]'",
    "faster_coco_eval": "'.[coco]'",
    "transformers": "'./predictor[transformers]'",
    "ts": "'./predictor[torchserve]'",
}


def how_to_install(error: BaseException) -> str | None:
    """None unless the error is the absence of one of those."""
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if where := _INSTALLED_BY.get(package):
        return f"{package} is missing; in a clone of pixrelay, run: pip install {where}"
    if package in ("torch", "torchvision", "timm", "safetensors", "huggingface_hub"):
        return f"{package} is missing; without it, serve a folder from pixrelay optimize"
    return None


def require(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise StartupError(how_to_install(error) or error) from error
