"""Reads a checkpoint as a flat table, without running any code that it may hold."""

import pickle
import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file

from pixrelay.errors import StartupError, first_line

_MOST_ENTRIES = 1_000_000  # a pickle can hold itself, or one object any number of times
_TENSOR_MAKERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
_LFS_POINTER = b"version https://git-lfs"


@dataclass
class Checkpoint:
    """Nested keys are joined by dots."""

    values: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=dict)  # of each layer's format, by prefix


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with warnings.catch_warnings(action="ignore"):  # about objects that are skipped anyway
            content, is_plain = _content(path)
        checkpoint = _flat(content)
    except Exception as error:
        raise StartupError(f"can't read weights from {path}: {first_line(error)}") from None
    if any(isinstance(value, torch.Tensor) for value in checkpoint.values.values()):
        return checkpoint
    raise StartupError(
        f"{path} holds no state dict"
        if is_plain
        else f"{path} is not plain weights, and its pickled objects could run code; "
        "save it with torch.save(model.state_dict(), FILE) or as .safetensors"
    )


def _content(path: Path) -> tuple[Any, bool]:
    """Returns the content, and whether it holds nothing but tensors and plain data."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise StartupError("it is only a Git LFS pointer; run git lfs pull")
    if path.suffix.lower() == ".safetensors":
        return load_file(path), True
    try:
        return torch.load(path, map_location="cpu", weights_only=True), True
    except pickle.UnpicklingError:  # never raised for TorchScript, which the next call would run
        this = sys.modules[__name__]
        return torch.load(path, map_location="cpu", pickle_module=this, weights_only=False), False


def _flat(content: Any) -> Checkpoint:
    checkpoint, entries = Checkpoint(), [("", content)]
    for prefix, value in entries:
        if len(entries) > _MOST_ENTRIES or prefix.count(".") > 100:
            raise ValueError("its entries have no end")
        if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping) or prefix.endswith("_extra_state."):
            checkpoint.values[prefix.removesuffix(".")] = value
            continue
        entries += [(f"{prefix}{key}.", item) for key, item in value.items()]
        for layer, version in (getattr(value, "_metadata", None) or {}).items():
            checkpoint.versions[f"{prefix}{layer}." if layer else prefix] = version
    return checkpoint


class _Inert(dict[Any, Any]):
    """Stands for any class or function that a pickle names. It keeps items, and does nothing."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __call__(self, *args: object, **kwargs: object) -> "_Inert":
        return _Inert()

    __setstate__ = append = extend = add = __call__


# With `load`, this makes the module a `pickle_module` for torch.load.
class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _TENSOR_MAKERS:
            return partial(getattr(torch._utils, name))  # wrapped, as a pickle can set attributes
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        # Nothing here has source code, which torch's old format compares and may write a patch for.
        return type("Skipped", (_Inert,), {"__module__": "builtins"})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
