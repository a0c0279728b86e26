"""State dicts, read without running any code that a file may hold."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from pixrelay.errors import StartupError, first_line

StateDict = dict[str, torch.Tensor]
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")


def read_weights(path: Path) -> StateDict:
    state: Any
    try:
        if path.suffix == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise StartupError(
            f"{path} is not plain weights, and other pickled objects could run code; "
            "save it with torch.save(model.state_dict(), FILE) or as .safetensors"
        ) from None
    except Exception as error:
        raise StartupError(f"can't read weights from {path}: {first_line(error)}") from None
    if isinstance(state, Mapping):  # a training checkpoint keeps the weights under a key
        inner = (state.get(key) for key in _CHECKPOINT_KEYS)
        state = next((value for value in inner if isinstance(value, Mapping)), state)
    if not isinstance(state, Mapping) or not state:
        raise StartupError(f"{path} holds no state dict")
    return dict(state)


def load_weights(module: torch.nn.Module, state: StateDict, path: Path) -> None:
    try:
        module.load_state_dict(unwrapped(state, module))
    except RuntimeError as error:
        problems = [line.strip()[:160] for line in str(error).splitlines()[1:3]]
        raise StartupError(f"{path} does not fit the model: {'; '.join(problems)}") from None


def unwrapped(state: StateDict, module: torch.nn.Module) -> StateDict:
    """Without the prefix that DataParallel, torch.compile or Lightning put before every key."""
    wanted = module.state_dict().keys()
    for prefix in ("module.", "_orig_mod.", "model.") * 2:
        if wanted.isdisjoint(state) and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state
