"""An ONNX file, which OpenVINO reads by itself."""

import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openvino as ov

from pixrelay.errors import StartupError
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.resolver import resolve_inputs
from pixrelay_predictor.analysis.onnx_graph import OnnxGraph
from pixrelay_predictor.analysis.onnx_preprocessing import with_graphs_preprocessing
from pixrelay_predictor.analysis.probing import disagreement, probe
from pixrelay_predictor.artifact import Artifact
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, core, gist
from pixrelay_predictor.formats.base import Files, ReadyFormat
from pixrelay_predictor.formats.sidecars import described_by_files, files_beside
from pixrelay_predictor.formats.yolo import described_by_metadata
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.batch_shapes import gains_from_batches, has_large_rows
from pixrelay_predictor.openvino.conversion import Conversion, installed
from pixrelay_predictor.spec import ModelSpec

# The key `location`, then a length, then the name of a file of weights.
_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
_INEXACT = {ov.Type.f64: "FP64", ov.Type.bf16: "BF16", ov.Type.string: "text"}
_INDEXES = (ov.Type.i32, ov.Type.i64, ov.Type.u32, ov.Type.u64)
_RECIPE_KEYS = ("Image.BitmapPixelFormat", "Image.NominalPixelRange", "imgsz")  # the last is YOLO's


class OnnxFile(ReadyFormat):
    example = "FILE.onnx"
    suffixes = (".onnx",)
    is_export = True

    def files(self, spec: ModelSpec) -> Files:
        path = Path(spec.location)
        return Files([path, *_external_data(path)], files_beside(path))

    def open(self, spec: ModelSpec) -> Artifact:
        spec.check_openvino_is_allowed("an ONNX file")
        try:
            graph = core().read_model(spec.location)
            _check(graph, asked=spec.run.engine == "openvino")
            facts = _stated(graph, spec).noting(engine="an ONNX file")
            plain = OpenVinoEngine(graph, _output_names(graph), "FP32", None)
        except RuntimeError as error:
            fix = "; copy its links as files, as cp -L does" * ("base directory" in str(error))
            raise StartupError(
                f"OpenVINO can't read {spec.location}: {gist(error)}{fix}"
            ) from error
        facts, trials = probe(plain, facts, spec, _fixed_rows(graph))
        inputs, batches = resolve_inputs(facts, spec.overrides).inputs, facts.observed.batches
        example = [array.shape for array in trials[0].inputs.values()]
        made_with = installed(("pixrelay", "openvino"))
        for each in _graphs(graph, inputs, batches=batches):
            rows = _fixed_rows(each) if batches else None
            shapes = tuple((rows, *shape[1:]) if rows else shape for shape in example)
            conversion = Conversion(each, facts, inputs, shapes, made_with=made_with)
            engine = conversion.engine()
            if not (problem := disagreement(conversion.for_any_rows(engine), trials)):
                return OpenVinoArtifact(conversion.inspected(engine), engine)
        raise StartupError(
            f"two runs of it disagree {problem}; if nothing in it is random, export it with a free "
            "batch size"
        )


def _external_data(onnx: Path) -> list[Path]:
    with onnx.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [(found.end(), ord(found[1])) for found in _EXTERNAL_DATA.finditer(content)]
        names = {content[start : start + size].decode(errors="replace") for start, size in spans}
    return [path for name in sorted(names) if (path := onnx.parent / name).is_file()]


def _output_names(graph: ov.Model) -> list[str]:
    """A tensor may have several names, and only this one is the file's name for the output."""
    return [result.friendly_name.removesuffix("/sink_port_0") for result in graph.get_results()]


def _check(graph: ov.Model, *, asked: bool) -> None:
    """`asked` says that the user chose OpenVINO."""
    names = [parameter.friendly_name for parameter in graph.get_parameters()]
    for name, port in zip(names + _output_names(graph), graph.inputs + graph.outputs, strict=True):
        if kind := _INEXACT.get(port.element_type):
            raise StartupError(f"{name} is {kind}, which OpenVINO would not keep exact")
    for name, port in zip(names, graph.inputs, strict=True):
        if port.partial_shape.rank.is_dynamic:
            raise StartupError(f"it states no shape for {name}; export it with one")
        if port.element_type in _INDEXES and not asked:
            raise StartupError(
                f"{name} holds integers, of which OpenVINO keeps 32 bits, and it answers for an "
                "index that is out of range; --engine openvino accepts that"
            )
    if any(map(_averages_over_images, graph.get_ops())):
        raise StartupError(
            "it was saved in training mode, so its batch norm would change the answers; "
            "call eval() on the model before exporting it"
        )
    resizes = (node for node in graph.get_ops() if node.get_type_name() == "Interpolate")
    if any(node.get_attributes().get("antialias") for node in resizes):
        raise StartupError(
            "it resizes with antialiasing, for which OpenVINO gives other values; leave the "
            "resizing to a recipe, or save the model with torch.export"
        )


def _averages_over_images(node: ov.Node) -> bool:
    """As a batch norm does in training, for each channel."""
    if node.get_type_name() != "ReduceMean":
        return False
    rank, axes = node.get_input_partial_shape(0).rank, node.input_value(1).get_node()
    if rank.is_dynamic or axes.get_type_name() != "Constant" or (count := rank.get_length()) < 2:
        return False
    return sorted(axes.data.ravel() % count) == [0, *range(2, count)]


def _stated(graph: ov.Model, spec: ModelSpec) -> Facts:
    inputs = [
        TensorSpec(
            parameter.element_type.to_dtype(),
            [size.get_length() if size.is_static else -1 for size in parameter.partial_shape],
            name=parameter.friendly_name,
        )
        for parameter in graph.get_parameters()
    ]
    stated, own = Facts(inputs=tuple(inputs)), OnnxGraph(Path(spec.location))
    names = [value.name for value in own.outputs]
    shapes = {name: shape for name in names if (shape := own.shape(name)) is not None}
    if described := described_by_metadata(stated, own.metadata, shapes, spec.overrides):
        return described
    shown = with_graphs_preprocessing(stated, own)
    if described := described_by_files(shown, spec, names):
        return described
    if own.metadata.keys() & _RECIPE_KEYS:
        return replace(stated, recipe_problem="its metadata is not read: state its recipe")
    return shown


def _fixed_rows(graph: ov.Model) -> int | None:
    """The size that every input and output has first, if it is fixed."""
    shapes = [port.partial_shape for port in graph.inputs + graph.outputs]
    if not all(shape.rank.is_static and len(shape) and shape[0].is_static for shape in shapes):
        return None
    first, *others = {shape[0].get_length() for shape in shapes}
    is_batch = not others and all(len(port.partial_shape) > 1 for port in graph.inputs)
    return int(first) if is_batch else None


def _graphs(
    graph: ov.Model, inputs: tuple[TensorSpec, ...], *, batches: bool
) -> Iterator[ov.Model]:
    """The fastest first."""
    is_row_by_row = batches and has_large_rows(inputs) and not gains_from_batches(graph)
    if is_row_by_row and graph.is_dynamic():
        one_row = graph.clone()
        with suppress(RuntimeError):
            one_row.reshape({index: [1, *spec.shape[1:]] for index, spec in enumerate(inputs)})
            yield one_row
    yield graph
