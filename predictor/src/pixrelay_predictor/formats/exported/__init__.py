"""A program that `torch.export.save` wrote."""

from pixrelay_predictor.formats.base import TorchFormat, zip_members
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec


class Exported(TorchFormat):
    example = "FILE.pt2"
    suffixes = (".pt2",)

    def recognises(self, location: str) -> bool:
        return bool(zip_members(location) & {"archive_format", "serialized_exported_program.json"})

    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        from pixrelay_predictor.formats.exported.program import load_program

        return load_program(spec.location, device)
