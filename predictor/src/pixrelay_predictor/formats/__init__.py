"""From a model spec to a torch module. Importing this package imports no framework."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pixrelay.errors import StartupError
from pixrelay.model.info import ModelInfo
from pixrelay_predictor.formats import hub
from pixrelay_predictor.sources import Kind, ModelSource

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class TorchModel:
    module: "torch.nn.Module"  # in evaluation mode; takes its inputs by position
    stated: ModelInfo  # only what the model says about itself
    # An exported program knows the shapes that it was made with, and the rows that it admits.
    example_shapes: tuple[tuple[int, ...], ...] = ()
    max_rows: int | None = None
    fixed_rows: int | None = None
    # transformers looks at a mask to skip work, and leaves that out when it is exported.
    reads_only_to_skip: bool = False


def model_files(source: ModelSource) -> list[Path] | None:
    """The files that decide what the model computes, fetched if need be. None: they are unknown."""
    weights = [source.weights.file] if source.weights else []
    match source.kind:
        case Kind.HUB | Kind.HUB_FOLDER:
            return [*hub.locate(source).files, *weights]
        case Kind.TORCHVISION:
            return weights
        case Kind.EXPORTED | Kind.TORCHSCRIPT:
            return [Path(source.spec), *weights]
    return None  # Python code can read and import anything


def model_texts(source: ModelSource) -> tuple[str, ...]:
    """The labels that are built into the model, as a zero-shot classifier's are."""
    may_have_any = source.labels and source.kind in (Kind.HUB, Kind.HUB_FOLDER)
    return hub.locate(source).texts if may_have_any else ()


def load_module(source: ModelSource, device: str) -> TorchModel:
    """A program names devices in its graph, so it is loaded onto `device`. A module moves later."""
    match source.kind:
        case Kind.HUB | Kind.HUB_FOLDER:
            if (repository := hub.locate(source)).is_timm:
                from pixrelay_predictor.formats.timm_models import load_timm

                return load_timm(source, repository)
            from pixrelay_predictor.formats.transformers_models import load_transformers

            return load_transformers(source, repository)
        case Kind.TORCHVISION:
            from pixrelay_predictor.formats.torchvision_models import load_torchvision

            return load_torchvision(source)
        case Kind.EXPORTED | Kind.TORCHSCRIPT:
            from pixrelay_predictor.formats.programs import load_exported, load_torchscript

            load = load_exported if source.kind is Kind.EXPORTED else load_torchscript
            return load(source, device)
        case Kind.PYTHON:
            from pixrelay_predictor.formats.python_file import load_python

            return load_python(source)
    raise StartupError(f"{source.spec} holds no PyTorch module; optimize the original model")
