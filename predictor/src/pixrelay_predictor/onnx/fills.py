"""Fills in a model's extra inputs that follow from the image: a pixel mask, or the image's size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pixrelay.errors import StartupError
from pixrelay.model.contract import TensorSpec
from pixrelay.tensors import DTYPES, Array, Tensors
from pixrelay_predictor.analysis.probing import attempt, sample
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import Adapter

_SIDE = 640  # for a free size
_ROWS, _HEIGHT, _WIDTH = 0, 2, 3  # the image's axes


@dataclass(frozen=True)
class Fill:
    """A mask is all ones. The other kinds hold the image's size, in the order of their name."""

    spec: TensorSpec
    kind: Literal["mask", "width_height", "height_width"]

    def array_for(self, images: Array) -> Array:
        dtype = DTYPES[self.spec.dtype]
        if self.kind == "mask":  # some exports fix its size, and resize it themselves
            sizes = zip(self.spec.shape, (_ROWS, _HEIGHT, _WIDTH), strict=True)
            return np.ones([images.shape[axis] if n == -1 else n for n, axis in sizes], dtype)
        return np.tile(np.take(images.shape, self._axes).astype(dtype), (len(images), 1))

    def node_for(self, images: ov.Output) -> ov.Node:
        def sizes(*axes: int) -> ov.Node:
            return ops.gather(ops.shape_of(images), np.array(axes), 0)

        if self.kind == "mask":
            stated = zip(self.spec.shape, (_ROWS, _HEIGHT, _WIDTH), strict=True)
            shape = [sizes(axis) if n == -1 else ops.constant(np.array([n])) for n, axis in stated]
            values = ops.constant(np.array(1))
        else:
            shape, values = [sizes(_ROWS), ops.constant(np.array([2]))], sizes(*self._axes)
        return ops.convert(ops.broadcast(values, ops.concat(shape, 0)), DTYPES[self.spec.dtype])

    @property
    def _axes(self) -> tuple[int, int]:
        return (_WIDTH, _HEIGHT) if self.kind == "width_height" else (_HEIGHT, _WIDTH)


class Filled(Adapter):
    """Takes only the images, and fills in the other inputs."""

    def __init__(self, engine: Engine, fills: Sequence[Fill]) -> None:
        super().__init__(engine)
        self._fills = fills

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        (images,) = inputs.values()
        filled = {fill.spec.name: fill.array_for(images) for fill in self._fills}
        return self.engine.run(inputs | filled, alone=alone)


def fill_graph(graph: ov.Model, fills: Sequence[Fill]) -> None:
    """Builds the fills into the graph itself, so that an optimized folder includes them."""
    images, *others = graph.get_parameters()
    for fill, parameter in zip(fills, others, strict=True):
        parameter.output(0).replace(fill.node_for(images.output(0)).output(0))
        graph.remove_parameter(parameter)
    graph.validate_nodes_and_infer_types()


def fills_for(inputs: Sequence[TensorSpec], engine: Engine) -> tuple[Fill, ...]:
    """One for each input after the first, or none at all."""
    image, *others = inputs
    if len(image.shape) != 4 or image.shape[1] not in (1, 3, -1):
        return ()
    fills = []
    for spec in others:
        match spec.name, spec.shape:
            case "pixel_mask", [_, _, _]:  # transformers'
                fills.append(Fill(spec, "mask"))
            case "orig_target_sizes", [_, 2 | -1]:  # RT-DETR's, D-FINE's and DEIM's
                fills.append(Fill(spec, "width_height"))
            case _:
                return ()
    try:
        return tuple(_in_its_order(fill, image, fills, engine) for fill in fills)
    except StartupError:
        return ()


def _in_its_order(fill: Fill, image: TensorSpec, fills: Sequence[Fill], engine: Engine) -> Fill:
    """Finds whether width or height comes first, by doubling one and seeing how the boxes move.

    RT-DETR puts the width first, and transformers the height.
    """
    if fill.kind == "mask":
        return fill
    free = zip(image.shape, (1, 3, _SIDE, _SIDE), strict=True)
    inputs = sample([image], (tuple(default if n == -1 else n for n, default in free),))
    inputs |= {each.spec.name: each.array_for(inputs[image.name]) for each in fills}
    doubled = inputs[fill.spec.name].copy()
    doubled[:, 0] *= 2
    before = attempt(engine, inputs).outputs
    after = attempt(engine, inputs | {fill.spec.name: doubled}).outputs
    for name, boxes in before.items():
        if boxes.shape[-1:] == (4,) and boxes.shape == after[name].shape:
            wider, taller = (
                np.allclose(after[name], boxes * factors, atol=2)  # it may round to pixels
                for factors in ((2, 1, 2, 1), (1, 2, 1, 2))
            )
            if wider != taller:
                return Fill(fill.spec, "width_height" if wider else "height_width")
    raise StartupError(f"its boxes don't follow {fill.spec.name}")
