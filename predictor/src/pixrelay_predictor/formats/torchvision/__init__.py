"""`torchvision:NAME`, with the recipe and labels of its default weights."""

from pixrelay_predictor.formats.base import Files, TorchFormat
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec

_PREFIX = "torchvision:"


class Torchvision(TorchFormat):
    example = f"{_PREFIX}NAME"
    takes_weights = True

    def recognises(self, location: str) -> bool:
        return location.startswith(_PREFIX)

    def default_name(self, location: str) -> str:
        return location.removeprefix(_PREFIX)

    def files(self, spec: ModelSpec) -> Files:
        return Files([])  # its name fixes its weights

    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        from pixrelay_predictor.formats.torchvision.models import load_torchvision

        return load_torchvision(self.default_name(spec.location).lower(), spec)
