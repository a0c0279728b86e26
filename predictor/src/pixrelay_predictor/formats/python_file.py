"""`FILE.py:CALLABLE`: a module that the user's own code builds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast, get_args

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.labels import labels_from
from pixrelay.process.user_code import user_file
from pixrelay.settings import Scores
from pixrelay_predictor.formats.base import Files, TorchFormat
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec


class PythonFile(TorchFormat):
    example = "FILE.py:CALLABLE"
    takes_weights = True
    is_cached = False  # its code can read and import anything

    def recognises(self, location: str) -> bool:
        file, _, function = location.rpartition(":")
        if location.endswith(".py") or (file.endswith(".py") and not function):
            raise StartupError(
                f"--model {location}: name the function that builds it, as {self.example}"
            )
        if file.endswith(".py") and not Path(file).is_file():
            raise StartupError(f"--model {location}: there is no file {file}")
        return file.endswith(".py")

    def files(self, spec: ModelSpec) -> Files:
        return Files([Path(spec.location.rpartition(":")[0])])

    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        import torch

        from pixrelay_predictor.pytorch.jit import restore_jit
        from pixrelay_predictor.pytorch.weights import with_weights

        file, _, function = spec.location.rpartition(":")
        restore_jit()
        with user_file(Path(file)) as code:
            if not callable(build := getattr(code, function, None)):
                raise StartupError(f"{file} defines no function or class {function!r}")
            module = build()
        if not isinstance(module, torch.nn.Module):
            kind = type(module).__name__
            raise StartupError(f"{spec.location} returned {kind}, not a torch.nn.Module")
        facts = with_weights(module, _facts_of(module), spec)
        module.eval()  # it returns None where `train` is overridden without a return
        return TorchModel(module, facts)


def _facts_of(module: object) -> Facts:
    labels, recipe = getattr(module, "labels", None), getattr(module, "recipe", None)
    scores = getattr(module, "scores", None)
    if not isinstance(scores, str):  # a layer may have this name
        scores = None
    elif scores not in get_args(Scores):
        raise StartupError(f"the module's scores must be one of {', '.join(get_args(Scores))}")
    inputs = _specs(module, "input_specs")
    return Facts(
        inputs=inputs,
        has_stated_inputs=bool(inputs),
        outputs=_specs(module, "output_specs"),
        recipe=None if recipe is None else Recipe.model_validate(recipe),
        labels=None if labels is None else _labels(labels),
        scores=cast(Scores | None, scores),
    )


def _labels(labels: Any) -> tuple[str, ...]:
    try:
        if isinstance(labels, str | set | frozenset):
            raise ValueError(f"expected names in the model's order, got a {type(labels).__name__}")
        if isinstance(labels, Mapping):
            return labels_from(dict(labels))
        return tuple(map(str, labels))
    except ValueError as error:
        raise StartupError(f"the module's labels: {error}") from None


def _specs(module: object, attribute: str) -> tuple[TensorSpec, ...]:
    specs = getattr(module, attribute, ())
    if not isinstance(specs, list | tuple) or not all(isinstance(s, TensorSpec) for s in specs):
        raise StartupError(f"the module's {attribute} must be a list of pixrelay.TensorSpec")
    return tuple(specs)
