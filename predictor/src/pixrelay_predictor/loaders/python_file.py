"""`FILE.py:CALLABLE`: a module that the user's own code builds."""

import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from pixrelay.contract import TensorSpec
from pixrelay.errors import StartupError, first_line
from pixrelay.imaging.recipe import Recipe
from pixrelay.model_info import ModelInfo
from pixrelay_predictor.loaders import TorchModel
from pixrelay_predictor.loaders.weights import load_weights, read_weights
from pixrelay_predictor.sources import ModelSource


def load_python(source: ModelSource, weights: Path | None) -> TorchModel:
    file, _, function = source.spec.rpartition(":")
    path = Path(file).absolute()
    try:
        module = _build(path, function, source.name)
    except StartupError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise StartupError(f"{file}{''.join(lines[-1:])}: {first_line(error)}") from error
    if not isinstance(module, torch.nn.Module):
        raise StartupError(f"{source.spec} returned {type(module).__name__}, not a torch.nn.Module")
    if weights:
        load_weights(module, read_weights(weights), weights)
    labels, recipe = getattr(module, "labels", None), getattr(module, "recipe", None)
    stated = ModelInfo(
        source.name,
        inputs=_specs(module, "input_specs"),
        outputs=_specs(module, "output_specs"),
        recipe=None if recipe is None else Recipe.model_validate(recipe),
        labels=None if labels is None else tuple(map(str, labels)),
    )
    return TorchModel(module.eval(), stated)


def _build(path: Path, function: str, model_name: str) -> Any:
    # Two models may each come from a model.py, and neither may shadow an installed package.
    name = f"pixrelay_model_{model_name.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    code = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Its neighbours come first while it loads, as for a script, and last for whatever follows.
    sys.path.insert(0, folder := str(path.parent))
    try:
        spec.loader.exec_module(code)
        build = getattr(code, function, None)
        if not callable(build):
            raise StartupError(f"{path} defines no function or class {function!r}")
        return build()
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


def _specs(module: torch.nn.Module, attribute: str) -> tuple[TensorSpec, ...]:
    specs = getattr(module, attribute, ())
    if not isinstance(specs, list | tuple) or not all(isinstance(s, TensorSpec) for s in specs):
        raise StartupError(f"the module's {attribute} must be a list of pixrelay.TensorSpec")
    return tuple(specs)
