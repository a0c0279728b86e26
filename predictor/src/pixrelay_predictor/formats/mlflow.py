"""A folder that MLflow wrote. The model in it is served if it is a graph, and not a pickle."""

from dataclasses import replace
from pathlib import Path

from pixrelay.errors import StartupError
from pixrelay.model.text_files import parse_yaml, read_text
from pixrelay_predictor.formats.base import Files, TorchFormat
from pixrelay_predictor.formats.exported import Exported
from pixrelay_predictor.formats.torchscript import TorchScript
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec

_MANIFEST = "MLmodel"
_IN_THE_MANUAL = 'as under "Other libraries" in docs/models.md'


class Mlflow(TorchFormat):
    example = "an MLflow folder"
    marker = _MANIFEST

    def recognises(self, location: str) -> bool:
        """A folder of the ONNX flavour is treated like any other folder with an ONNX file."""
        return super().recognises(location) and "onnx" not in _flavours(Path(location))

    def default_name(self, location: str) -> str:
        return Path(location).resolve().name

    def files(self, spec: ModelSpec) -> Files:
        model_format, inner = _model_in(spec)
        return model_format.files(inner)

    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        model_format, inner = _model_in(spec)
        return model_format.load_module(inner, device)


def _flavours(folder: Path) -> dict[str, dict[str, str]]:
    try:
        return dict(parse_yaml(read_text(folder / _MANIFEST))["flavors"])
    except (ValueError, KeyError, TypeError):
        raise StartupError(f"{folder / _MANIFEST} lists none of MLflow's flavors") from None


def _model_in(spec: ModelSpec) -> tuple[TorchFormat, ModelSpec]:
    flavours = _flavours(folder := Path(spec.location))
    if "pytorch" not in flavours:
        way_out = "save the torch module in it with mlflow.pytorch, or build it in FILE.py"
        if "transformers" in flavours:
            way_out = f"save its pipeline to a new folder with save_pretrained, {_IN_THE_MANUAL}"
        raise StartupError(
            f"{folder} is an MLflow model of the flavor {', '.join(flavours)}; {way_out}"
        )
    data = folder / flavours["pytorch"].get("model_data", "data")
    for model_format, file in (Exported(), data / "model.pt2"), (TorchScript(), data / "model.pth"):
        if model_format.recognises(str(file)):
            return model_format, replace(spec, location=str(file))
    if not (data / "model.pth").is_file():
        raise StartupError(f"{folder} is an MLflow model, but {data} has no model.pt2 or model.pth")
    raise StartupError(
        f"{folder} is an MLflow model whose model.pth is a pickle, which could run any code. Save "
        'it with serialization_format="pt2", or if you trust it, load it in FILE.py, '
        f"{_IN_THE_MANUAL}"
    )
