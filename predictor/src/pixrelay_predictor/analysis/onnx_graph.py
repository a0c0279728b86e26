"""An ONNX file's graph, for the analyses that read its operators. Large weights stay on disk."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from pixrelay.errors import StartupError, first_line
from pixrelay.tensors import Array
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.onnxruntime_engine import OnnxRuntimeEngine

_REALS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
_SMALL = 64  # elements: enough for any shape, axes or pads
_READS_ONLY_A_SHAPE = {"Shape", "Size"}


class OnnxGraph:
    """A "value" is the name of a tensor, as in ONNX. The file's local functions are inlined."""

    def __init__(self, path: Path) -> None:
        try:
            model = onnx.load(path, "protobuf", load_external_data=False)
        except DecodeError as error:
            raise StartupError(f"can't read {path} as ONNX: {first_line(error)}") from None
        if not model.graph.output:
            raise StartupError(f"can't read {path} as ONNX: it holds no graph")
        self.path = path
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self._model = onnx.inliner.inline_local_functions(model) if model.functions else model
        graph = self._model.graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        # Old files list their weights among the inputs.
        self.inputs = [value for value in graph.input if value.name not in self._weights]
        self.outputs = list(graph.output)
        self.nodes = list(graph.node)  # each comes after those that make its inputs
        self.producers = {value: node for node in self.nodes for value in node.output if value}

    def all_nodes(self) -> Iterator[NodeProto]:
        """Includes the nodes in branches, loops and functions that could not be inlined."""
        for body in (self.nodes, *(function.node for function in self._model.functions)):
            yield from _with_subgraphs(body)

    @property
    def opset(self) -> int:
        ours = (each for each in self._model.opset_import if each.domain in ("", "ai.onnx"))
        return next((each.version for each in ours), 0)

    def shape(self, value: str) -> tuple[int, ...] | None:
        """-1 stands for a dynamic dimension. Returns None if even the rank is unknown."""
        if value in self._weights:
            return tuple(self._weights[value].dims)
        return shape_of(self._inferred[value]) if value in self._inferred else None

    def element_type(self, value: str) -> int:
        """One of TensorProto's, or 0 if it is unknown."""
        if value in self._weights:
            return self._weights[value].data_type
        return self._inferred[value].type.tensor_type.elem_type if value in self._inferred else 0

    def may_be_real(self, value: str) -> bool:
        return self.element_type(value) in {*_REALS, TensorProto.UNDEFINED}

    def varies(self, value: str) -> bool:
        """Whether it depends on the values of an input, and not only on weights and shapes."""
        return value in self._varying

    def constant(self, value: str) -> Array | None:
        """None unless it is a weight or a Constant."""
        if value in self._weights:
            return self._read(self._weights[value])
        if (node := self.producers.get(value)) and node.op_type == "Constant":
            held = helper.get_attribute_value(node.attribute[0])
            if isinstance(held, TensorProto):
                return self._read(held)
            return np.asarray(held)
        return None

    def engine_for(self, *values: str) -> Engine:
        """An engine that computes these values from the first input. Raises RuntimeError."""
        needed, nodes = set(values), []
        for node in reversed(self.nodes):
            if needed & {*node.output}:
                needed.update(sources_of(node))
                nodes.append(node)
        weights = [
            numpy_helper.from_array(self._read(tensor), name)
            for name, tensor in self._weights.items()
            if name in needed
        ]
        outputs = [ValueInfoProto(name=value) for value in values]
        part = helper.make_graph(nodes[::-1], "part", self.inputs[:1], outputs, weights)
        return OnnxRuntimeEngine(self._model_of(part).SerializeToString())

    def _model_of(self, graph: GraphProto) -> onnx.ModelProto:
        return helper.make_model(
            graph,
            ir_version=max(self._model.ir_version, 4),  # from 4, weights needn't be inputs
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )

    def _read(self, tensor: TensorProto) -> Array:
        """Reads external data directly, as onnx's own reader refuses symlinks.

        An engine has already loaded the file by now, and so has accepted the data's location.
        """
        if not uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        place = ExternalDataInfo(tensor)
        with (self.path.parent / place.location).open("rb") as file:
            file.seek(place.offset or 0)
            data = file.read(place.length or -1)
        return numpy_helper.to_array(
            TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        )

    @cached_property
    def _inferred(self) -> dict[str, ValueInfoProto]:
        """Shape inference copies the model several times, so large weights are made inputs."""
        inputs, small = [*self.inputs], []
        for name, tensor in self._weights.items():
            if math.prod(tensor.dims) > _SMALL or uses_external_data(tensor):
                inputs.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
            else:
                small.append(tensor)
        known = self._model.graph.value_info
        graph = helper.make_graph(self.nodes, "light", inputs, self.outputs, small, None, known)
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            graph = onnx.shape_inference.infer_shapes(self._model_of(graph), data_prop=True).graph
        return {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}

    @cached_property
    def _varying(self) -> set[str]:
        varying = {value.name for value in self.inputs}
        for node in self.nodes:
            if node.op_type not in _READS_ONLY_A_SHAPE and varying.intersection(sources_of(node)):
                varying.update(filter(None, node.output))
        return varying


def attributes_of(node: NodeProto) -> dict[str, Any]:
    """The attributes that the file states, without defaults. Strings are decoded."""
    values = {a.name: helper.get_attribute_value(a) for a in node.attribute if not a.ref_attr_name}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in values.items()}


def sources_of(node: NodeProto) -> list[str]:
    """Its inputs, and the values that its branches or its body read."""
    return [value for each in _with_subgraphs([node]) for value in each.input if value]


def shape_of(value: ValueInfoProto) -> tuple[int, ...] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    sizes = value.type.tensor_type.shape.dim
    return tuple(max(size.dim_value, -1) if size.HasField("dim_value") else -1 for size in sizes)


def _with_subgraphs(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        graphs: list[GraphProto] = [g for a in node.attribute for g in (a.g, *a.graphs)]
        yield from _with_subgraphs(inner for graph in graphs for inner in graph.node)
