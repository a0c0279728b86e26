"""A timm, transformers or sentence-transformers model, from the Hugging Face hub or a folder."""

import re
from pathlib import Path

from pixrelay.model.text_files import read_json
from pixrelay_predictor.formats.base import Files, TorchFormat
from pixrelay_predictor.formats.hub.files import ADAPTER, CONFIG, OPEN_CLIP, WEIGHTS, locate
from pixrelay_predictor.formats.hub.sentence_files import MODULES
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
# A mistyped path is not looked up on the hub.
_FILE_NAME = re.compile(r"\.(pt2?|pth|ts|jit|torchscript|mar|safetensors|bin|ckpt|onnx|gz|zip)$")
_EXPORTS = (".onnx", ".pt2", ".pt", ".torchscript")


class Hub(TorchFormat):
    example = "owner/name or its folder"
    takes_weights = True

    def recognises(self, location: str) -> bool:
        is_id = _HUB_ID.fullmatch(location) and ".." not in location
        return _is_its_folder(Path(location)) or bool(is_id and not _FILE_NAME.search(location))

    def default_name(self, location: str) -> str:
        if (folder := Path(location)).is_absolute():
            config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
            return str(config.get("architecture") or folder.resolve().name)
        owner, name = location.partition("@")[0].split("/")
        return name.partition(".")[0] if owner == "timm" else name  # without the weights' tag

    def files(self, spec: ModelSpec) -> Files:
        found = locate(spec)
        return Files(found.weights, found.other_files)

    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        found = locate(spec)
        if (modules := found.modules) and not (found.texts and modules.keeps_directions):
            from pixrelay_predictor.formats.hub.sentence_models import load_sentence_model

            return load_sentence_model(spec, found, modules)
        if found.is_timm:
            from pixrelay_predictor.formats.hub.timm_models import load_timm

            return load_timm(spec, found)
        from pixrelay_predictor.formats.hub.transformers_models import load_transformers

        return load_transformers(spec, found)


def _is_its_folder(folder: Path) -> bool:
    """False if the folder's config files only describe an exported model that lies beside them."""
    if not (folder / CONFIG).is_file():
        has_export = any(any(folder.glob(f"*{suffix}")) for suffix in _EXPORTS)
        is_foreign = any((folder / name).is_file() for name in (ADAPTER, OPEN_CLIP))
        return (folder / MODULES).is_file() or (is_foreign and not has_export)
    has_weights = any((folder / name).is_file() for name in WEIGHTS)
    # timm's config may be there for --weights.
    return (
        has_weights
        or not any(folder.glob("*.onnx"))
        or "model_type" not in read_json(folder / CONFIG)
    )
