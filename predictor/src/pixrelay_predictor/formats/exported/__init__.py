"""A program that `torch.export.save` wrote."""

from pathlib import Path

from pixrelay_predictor.formats.base import Files, TorchFormat, zip_members
from pixrelay_predictor.formats.sidecars import described_module, files_beside
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec


class Exported(TorchFormat):
    example = "FILE.pt2"
    suffixes = (".pt2",)

    def recognises(self, location: str) -> bool:
        return bool(zip_members(location) & {"archive_format", "serialized_exported_program.json"})

    def files(self, spec: ModelSpec) -> Files:
        return Files([Path(spec.location)], files_beside(Path(spec.location)))

    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        from pixrelay_predictor.formats.exported.program import load_program

        return described_module(load_program(spec.location, device), spec, device)
