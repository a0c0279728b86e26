"""A timm or transformers model, from the Hugging Face hub or from a folder of its files."""

import re
from pathlib import Path

from pixrelay.model.text_files import read_json
from pixrelay_predictor.formats.base import Files, TorchFormat
from pixrelay_predictor.formats.hub.files import CONFIG, locate
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
# A mistyped path is not looked up on the hub.
_FILE_NAME = re.compile(r"\.(pt2?|pth|ts|jit|torchscript|mar|safetensors|bin|ckpt|onnx|gz|zip)$")


class Hub(TorchFormat):
    example = "owner/name or its folder"
    marker = CONFIG
    takes_weights = True

    def recognises(self, location: str) -> bool:
        is_id = _HUB_ID.fullmatch(location) and ".." not in location
        return super().recognises(location) or bool(is_id and not _FILE_NAME.search(location))

    def default_name(self, location: str) -> str:
        if (folder := Path(location)).is_absolute():
            return str(read_json(folder / CONFIG).get("architecture") or folder.resolve().name)
        owner, name = location.partition("@")[0].split("/")
        return name.partition(".")[0] if owner == "timm" else name  # without the weights' tag

    def files(self, spec: ModelSpec) -> Files:
        found = locate(spec)
        return Files(found.weights, found.other_files)

    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        if (found := locate(spec)).is_timm:
            from pixrelay_predictor.formats.hub.timm_models import load_timm

            return load_timm(spec, found)
        from pixrelay_predictor.formats.hub.transformers_models import load_transformers

        return load_transformers(spec, found)
