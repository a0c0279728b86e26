"""A TorchScript file."""

import json
import warnings
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pixrelay.errors import ModelError, StartupError
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.overrides import Overrides
from pixrelay.tasks.base import Shapes, shapes_of
from pixrelay_predictor.formats.base import Files, TorchFormat, zip_members
from pixrelay_predictor.formats.sidecars import described_module, files_beside
from pixrelay_predictor.formats.yolo import Metadata, described_by_metadata, input_shape
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec


class TorchScript(TorchFormat):
    example = "a TorchScript file"
    suffixes = (".pt", ".pth", ".ts", ".jit", ".torchscript")
    takes_weights = True

    def recognises(self, location: str) -> bool:
        return "constants.pkl" in zip_members(location)

    def files(self, spec: ModelSpec) -> Files:
        return Files([Path(spec.location)], files_beside(Path(spec.location)))

    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        from pixrelay_predictor.pytorch.jit import restore_jit
        from pixrelay_predictor.pytorch.weights import with_weights

        import_module("torchvision")  # it registers operators that scripts call, such as nms
        extras = {"config.txt": b""}
        with warnings.catch_warnings(action="ignore"):  # deprecated, but users have these files
            module = restore_jit().load(spec.location, map_location=device, _extra_files=extras)
        _point_at(device, module.eval())
        model = TorchModel(module, Facts(inputs=_named_inputs(module, spec)), is_saved_graph=True)
        metadata = None
        with suppress(ValueError):  # others may keep any text there
            metadata = json.loads(extras["config.txt"])
        if isinstance(metadata, dict):
            model = _with_yolos_metadata(model, metadata, spec.overrides, device)
        model = replace(model, facts=with_weights(module, model.facts, spec))
        return described_module(model, spec, device)


def _with_yolos_metadata(
    model: TorchModel, metadata: Metadata, overrides: Overrides, device: str
) -> TorchModel:
    if not (shape := input_shape(metadata)):
        return model
    shapes = _output_shapes(model.module, (1, *shape[1:]), device)
    # With nms=True, its loop over the images is unrolled for the batch of the export.
    if not shapes and shape[0] > 1 and (shapes := _output_shapes(model.module, shape, device)):
        facts = replace(model.facts, inputs=(TensorSpec("FP32", shape),))
        model = replace(model, facts=facts, fixed_rows=shape[0])
    facts = described_by_metadata(model.facts, metadata, shapes, overrides) or model.facts
    if facts.task and not overrides.allows(facts.task):
        facts = replace(facts, task=None, labels=None, box_layout=None)
    return replace(model, facts=facts)


def _output_shapes(module: Any, shape: tuple[int, ...], device: str) -> Shapes:
    """Empty if the module fails on an input of that shape."""
    import torch

    from pixrelay_predictor.engines.torch_engine import named_outputs

    with suppress(ModelError, RuntimeError, torch.jit.Error), torch.no_grad():
        return shapes_of(named_outputs(module(torch.zeros(shape, device=device))))
    return {}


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
    """Rewrites the device constants that tracing recorded for tensors that `forward` creates."""
    for part in module.modules():
        for method in part._c._method_names():
            for constant in part._c._get_method(method).graph.findAllNodes("prim::Constant"):
                if constant.output().type().kind() == "DeviceObjType":
                    constant.s_("value", device)
