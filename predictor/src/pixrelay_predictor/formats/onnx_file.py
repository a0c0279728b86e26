"""An ONNX file. With a cached verdict, serving on OpenVINO imports no ONNX library."""

import mmap
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from pixrelay.errors import StartupError
from pixrelay.model.facts import Facts
from pixrelay.process.stamps import Stamp, stamp_of
from pixrelay_predictor.formats.base import Files, Format
from pixrelay_predictor.formats.sidecars import described_by_files, files_beside
from pixrelay_predictor.formats.yolo import described_by_metadata
from pixrelay_predictor.onnx.verdict import Verdict
from pixrelay_predictor.spec import ModelSpec

if TYPE_CHECKING:
    from pixrelay_predictor.analysis.onnx_graph import OnnxGraph

# Matches protobuf's encoding of the key `location`, and the length of the file name that follows.
_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x80-\xff]?)([\x01-\x7f])")
_RECIPE_KEYS = ("Image.BitmapPixelFormat", "Image.NominalPixelRange", "imgsz")  # the last is YOLO's


class OnnxFile(Format):
    example = "FILE.onnx"
    suffixes = (".onnx",)
    is_export = True

    def files(self, spec: ModelSpec) -> Files:
        path = Path(spec.location)
        return Files([path, *_external_data(path)], files_beside(path))

    def examine(self, spec: ModelSpec, *, on_onnxruntime: bool = True) -> Verdict:
        """Runs the file on each engine. That may crash, so call it in a child process."""
        from pixrelay_predictor.analysis.onnx_graph import OnnxGraph
        from pixrelay_predictor.onnx.examination import examine

        graph = OnnxGraph(Path(spec.location))
        return examine(graph, _described, spec, on_onnxruntime=on_onnxruntime)


def _external_data(onnx: Path) -> list[Path]:
    if not onnx.stat().st_size:
        raise StartupError(f"can't read {onnx}: it is empty")
    names = _external_names(onnx, stamp_of(onnx))
    return [path for name in names if (path := onnx.parent / name).is_file()]


@lru_cache(1 << 14)  # scanning 400 MB holds the GIL for 0.3 s, and a load asks several times
def _external_names(onnx: Path, _: Stamp) -> tuple[str, ...]:
    with onnx.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [(at.end(), _varint(*at.groups())) for at in _EXTERNAL_DATA.finditer(content)]
        names = {content[start : start + size].decode(errors="replace") for start, size in spans}
    return tuple(sorted(names))


def _varint(first: bytes, last: bytes) -> int:
    """Protobuf writes a length of 128 or more in two bytes, with the low seven bits first."""
    return ord(last) << 7 | ord(first) & 0x7F if first else ord(last)


def _described(stated: Facts, graph: "OnnxGraph", spec: ModelSpec) -> Facts:
    """Adds what the file's metadata says, or else the files beside it, or else its graph."""
    from pixrelay_predictor.analysis.onnx_preprocessing import with_graphs_preprocessing

    shown = with_graphs_preprocessing(stated, graph)
    stated = replace(stated, shown_recipe=shown.shown_recipe)
    names = [value.name for value in graph.outputs]
    shapes = {name: shape for name in names if (shape := graph.shape(name)) is not None}
    if described := described_by_metadata(stated, graph.metadata, shapes, spec.overrides):
        return described
    if described := described_by_files(shown, spec, names):
        return described
    if graph.metadata.keys() & _RECIPE_KEYS:
        return replace(stated, recipe_problem="its metadata is not read: state its recipe")
    return shown
