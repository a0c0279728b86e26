"""Keeps TorchScript working on a torch that has withdrawn it.

torch 2.16 took these names out of `torch.jit`, and kept their code in private modules. TorchServe's
handlers and users' model files call the public names, so those are put back.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn

import torch

from pixrelay.errors import StartupError

NEWEST_TESTED_TORCH = "2.16"
HOMES = {
    "_async": ("fork", "wait"),
    "_freeze": ("freeze", "optimize_for_inference"),
    "_fuser": ("set_fusion_strategy",),
    "_script": ("interface", "script", "script_method"),
    "_serialization": ("load", "save"),
    "_trace": ("trace", "trace_module"),
}


def restore_jit() -> Any:
    """`torch.jit`, with every function that older releases had."""
    for home, names in HOMES.items():
        for name in names:
            if not hasattr(torch.jit, name):
                setattr(torch.jit, name, _find(home, name))
    return torch.jit


def _find(home: str, name: str) -> Callable[..., Any]:
    def gone(*args: object, **kwargs: object) -> NoReturn:
        raise StartupError(
            f"it needs torch.jit.{name}, which torch {torch.__version__} no longer has; "
            f"install torch {NEWEST_TESTED_TORCH}, or save the model with torch.export"
        )

    try:
        function: Callable[..., Any] = getattr(import_module(f"torch.jit.{home}"), name)
    except (ImportError, AttributeError):
        return gone
    return function
