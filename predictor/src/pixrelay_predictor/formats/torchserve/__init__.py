"""A TorchServe archive, or its unpacked folder. Its handler runs in this process."""

from pathlib import Path

from pixrelay.model.text_files import read_json
from pixrelay_predictor.artifact import Artifact
from pixrelay_predictor.formats.base import Files, ReadyFormat
from pixrelay_predictor.formats.torchserve.archive import MANIFEST
from pixrelay_predictor.spec import ModelSpec


class TorchServe(ReadyFormat):
    example = "FILE.mar"
    suffixes = (".mar", ".tar.gz")
    marker = MANIFEST
    is_handler = True

    def default_name(self, location: str) -> str:
        if not (path := Path(location)).is_dir():
            return Path(location.removesuffix(".gz")).stem
        model = read_json(path / MANIFEST).get("model")
        return str((isinstance(model, dict) and model.get("modelName")) or path.resolve().name)

    def files(self, spec: ModelSpec) -> Files:
        if not (path := Path(spec.location)).is_dir():
            return Files([path])
        return Files([f for f in sorted(path.rglob("*")) if f.is_file() and f.suffix != ".pyc"])

    def open(self, spec: ModelSpec) -> Artifact:
        from pixrelay_predictor.formats.torchserve.loader import open_archive

        return open_archive(spec)
