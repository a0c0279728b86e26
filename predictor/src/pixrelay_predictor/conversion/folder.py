"""An OpenVINO graph with all that serving it needs, and its form on disk.

The cache and `pixrelay optimize` write the same folder. Nothing here imports torch.
"""

import json
import mmap
import zlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from pydantic import TypeAdapter

from pixrelay.errors import StartupError, first_line
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.tensors import Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import FixedRows
from pixrelay_predictor.engines.class_token import with_class_token_only
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, core
from pixrelay_predictor.engines.winograd import with_winograd
from pixrelay_predictor.probing import Shapes, sample
from pixrelay_predictor.scores import is_squashed_in
from pixrelay_predictor.sources import OPTIMIZED_MANIFEST, read_json

FORMAT_VERSIONS = (1, 2)  # the last is the one that is written
GRAPH, WEIGHTS = "model.xml", "model.bin"
FILES = (OPTIMIZED_MANIFEST, GRAPH, WEIGHTS)
_INFO = TypeAdapter(ModelInfo)
_STATED = {"name", "task", "recipe", "inputs", "outputs", "labels"}  # of it, in the manifest
_OPTIONAL = {"scores", "box_layout", "nms_iou", "recipe_problem", "origins"}


@dataclass(frozen=True)
class Conversion:
    graph: ov.Model
    stated: ModelInfo  # the user's settings go over this when it is served
    inputs: tuple[TensorSpec, ...]  # what the graph was checked on
    outputs: tuple[TensorSpec, ...]
    sample_shapes: Shapes
    batches: bool
    quantization: str | None = None
    max_rows: int | None = None
    made_with: dict[str, str] = field(default_factory=dict)
    weights: mmap.mmap | None = None  # what `graph` points into, when it was read from a folder

    def takes(self, specs: tuple[TensorSpec, ...]) -> bool:
        """Whether the graph can run everything that `specs` admit."""
        return len(specs) == len(self.inputs) and all(
            spec.enforce_shape
            and (spec.dtype, len(spec.shape)) == (own.dtype, len(own.shape))
            and all(size in (-1, asked) for size, asked in zip(own.shape, spec.shape, strict=True))
            for spec, own in zip(specs, self.inputs, strict=True)
        )

    def giving_only(self, names: Collection[str]) -> "Conversion":
        """Without the work for its other outputs. It stays whole if it lacks one of these."""
        if not set(names) < {spec.name for spec in self.outputs}:
            return self
        graph = self.graph.clone()
        for spec, result in zip(self.outputs, graph.get_results(), strict=True):
            if spec.name not in names:
                graph.remove_result(result)
        outputs = tuple(spec for spec in self.outputs if spec.name in names)
        return replace(self, graph=graph, outputs=outputs)

    def compile(self, precision: str = "FP32") -> OpenVinoEngine:
        names = [spec.name for spec in self.outputs]
        # In fewer bits, the transforms would magnify the rounding too much.
        exact = precision == "FP32" and not self.quantization
        # In a map, such as a segmentation, one wild pixel would spoil more of its neighbours.
        has_maps = any(len(spec.shape) > 2 for spec in self.outputs)
        graph = with_class_token_only(self.graph)
        if exact and not has_maps:
            graph = with_winograd(graph)
        return OpenVinoEngine(graph, names, precision, self.weights)

    @property
    def fixed_rows(self) -> int | None:
        if not self.batches or (rows := self.graph.inputs[0].get_partial_shape()[0]).is_dynamic:
            return None
        return int(rows.get_length())

    def for_any_rows(self, engine: OpenVinoEngine) -> Engine:
        return FixedRows(engine, self.fixed_rows) if self.fixed_rows else engine

    def is_squashed(self, output: str) -> bool:
        return is_squashed_in(self.graph, [spec.name for spec in self.outputs].index(output))

    def sample(self) -> Tensors:
        """Inputs for one run of the graph itself."""
        return sample(self.inputs, self.sample_shapes)


def write(conversion: Conversion, folder: Path) -> None:
    ov.save_model(conversion.graph, folder / GRAPH, compress_to_fp16=False)
    stated = conversion.stated
    manifest = {
        "version": FORMAT_VERSIONS[-1],
        "made_with": conversion.made_with,
        "crc32": {name: zlib.crc32(_mapped(folder / name) or b"") for name in (GRAPH, WEIGHTS)},
        "graph": {
            "quantization": conversion.quantization,
            "batches": conversion.batches,
            "max_rows": conversion.max_rows,
            "inputs": [asdict(spec) for spec in conversion.inputs],
            "outputs": [asdict(spec) for spec in conversion.outputs],
            "sample_shapes": conversion.sample_shapes,
        },
        **_INFO.dump_python(stated, mode="json", include=_STATED | _OPTIONAL),
    }
    (folder / OPTIMIZED_MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def read(folder: Path) -> Conversion:
    manifest = read_json(folder / OPTIMIZED_MANIFEST)
    if (version := manifest.get("version")) not in FORMAT_VERSIONS:
        raise StartupError(
            f"{folder} has format version {version}, and this release reads 1 and 2; "
            "upgrade pixrelay, or run pixrelay optimize again"
        )
    try:
        return _parse(manifest, folder)
    except (OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise StartupError(f"{folder} is damaged: {first_line(error)}") from None


def _parse(manifest: dict[str, Any], folder: Path) -> Conversion:
    xml, weights = (folder / GRAPH).read_bytes(), _mapped(folder / WEIGHTS)
    for name, content in ((GRAPH, xml), (WEIGHTS, weights or b"")):
        if zlib.crc32(content) != manifest["crc32"][name]:  # damaged weights would load
            raise ValueError(f"{name} does not match its checksum")
    tensor = ov.Tensor(
        np.frombuffer(weights or bytearray(1), np.uint8), shared_memory=bool(weights)
    )
    graph = manifest["graph"]
    return Conversion(
        graph=core().read_model(xml.decode(), tensor),
        stated=_INFO.validate_python({k: manifest[k] for k in _STATED | _OPTIONAL & {*manifest}}),
        inputs=tuple(TensorSpec(**fields) for fields in graph["inputs"]),
        outputs=tuple(TensorSpec(**fields) for fields in graph["outputs"]),
        sample_shapes=tuple(map(tuple, graph["sample_shapes"])),
        batches=graph["batches"],
        max_rows=graph.get("max_rows"),
        quantization=graph["quantization"],
        made_with=dict(manifest["made_with"]),
        weights=weights,
    )


def _mapped(path: Path) -> mmap.mmap | None:
    """None for an empty file. Copy-on-write only because OpenVINO shares no read-only array."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if path.stat().st_size else None
