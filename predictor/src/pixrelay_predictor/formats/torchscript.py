"""A TorchScript file."""

import json
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any

from pixrelay.errors import ModelError, StartupError
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.tasks.base import shapes_of
from pixrelay.tasks.box_layouts import layout_of
from pixrelay_predictor.formats.base import TorchFormat, zip_members
from pixrelay_predictor.formats.yolo import is_yolo_detector, with_metadata
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec


class TorchScript(TorchFormat):
    example = "a TorchScript file"
    suffixes = (".pt", ".pth", ".ts", ".jit", ".torchscript")
    takes_weights = True

    def recognises(self, location: str) -> bool:
        return "constants.pkl" in zip_members(location)

    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        from pixrelay_predictor.pytorch.jit import restore_jit
        from pixrelay_predictor.pytorch.weights import load_into

        import_module("torchvision")  # it registers operators that scripts call, such as nms
        extras = {"config.txt": b""}
        with warnings.catch_warnings(action="ignore"):  # deprecated, but users have these files
            module = restore_jit().load(spec.location, map_location=device, _extra_files=extras)
        _point_at(device, module.eval())
        facts = Facts(inputs=_named_inputs(module, spec), origins=load_into(module, spec.weights))
        metadata = None
        with suppress(ValueError):  # others may keep any text there
            metadata = json.loads(extras["config.txt"])
        if isinstance(metadata, dict) and is_yolo_detector(metadata):
            as_yolo = with_metadata(facts, metadata) if spec.overrides.allows("detection") else None
            if as_yolo and (spec.overrides.task or _gives_boxes(module, as_yolo, device)):
                facts = as_yolo
        return TorchModel(module, facts, is_saved_graph=True)


def _gives_boxes(module: Any, facts: Facts, device: str) -> bool:
    """YOLOv5's classifiers and segmenters have the same metadata as its detectors."""
    import torch

    from pixrelay_predictor.engines.torch_engine import named_outputs

    with suppress(ModelError, RuntimeError), torch.no_grad():
        image = torch.zeros(1, *facts.recipe.shape, device=device) if facts.recipe else None
        return bool(layout_of(facts, shapes_of(named_outputs(module(image)))))
    return False


def _named_inputs(module: Any, spec: ModelSpec) -> tuple[TensorSpec, ...]:
    """Triton matches inputs to `forward`'s arguments by name. Its config gives the rest."""
    if len(spec.triton_inputs) < 2:
        return ()
    names = [argument.name for argument in module.forward.schema.arguments[1:]]
    if not {*spec.triton_inputs} <= {*names}:
        return ()
    if {*(names := names[: len(spec.triton_inputs)])} != {*spec.triton_inputs}:
        raise StartupError(f"config.pbtxt must list forward's first arguments, {', '.join(names)}")
    return tuple(TensorSpec("FP32", (), name=name) for name in names)


def _point_at(device: str, module: Any) -> None:
    """Tracing writes down the device of every tensor that `forward` makes."""
    for part in module.modules():
        for method in part._c._method_names():
            for constant in part._c._get_method(method).graph.findAllNodes("prim::Constant"):
                if constant.output().type().kind() == "DeviceObjType":
                    constant.s_("value", device)
