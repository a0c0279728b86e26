"""All that needs the network or takes long, done before a run and kept for the next."""

import subprocess
from pathlib import Path

import numpy as np
from PIL import Image

from bench import venvs
from bench.bare import load_by_default
from bench.contestants import PIXRELAY
from bench.run import Plan
from bench.workloads import INPUTS, LARGE_PHOTO, PHOTO, RESNET18, Model, Workload


def prepare(plan: Plan, calibration: Path | None) -> None:
    INPUTS.mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys(c.venv for c in plan.contestants if c.venv):
        venvs.ensure(name)
    if not LARGE_PHOTO.exists():
        large_photo().save(LARGE_PHOTO, quality=90)
    for workload in plan.workloads:
        if not workload.top_class_file.exists():
            _find_top_class(workload)
    names = {contestant.name for contestant in plan.contestants}
    if any(contestant.venv is None for contestant in plan.contestants):
        for model in dict.fromkeys(workload.model for workload in plan.workloads):
            load_by_default(model)  # fetches it, and fills the conversion cache
    if "mosec-openvino" in names and not RESNET18.openvino_xml.exists():
        _convert_by_hand(RESNET18)
    if "pixrelay-folder" in names:
        _optimize(RESNET18, "fp32")
    if "pixrelay-int8" in names:
        _optimize(RESNET18, "int8", "--int8", f"--calibration={calibration}")


def large_photo(size: tuple[int, int] = (4032, 3024)) -> Image.Image:
    """The sample photo at a phone's size. Enlarging leaves no detail, which would make the file
    small and cheap to decode, so texture is added at three scales.
    """
    random = np.random.default_rng(0)
    enlarged = Image.open(PHOTO).convert("RGB").resize(size, Image.Resampling.BICUBIC)
    pixels = np.array(enlarged, np.float32)
    for scale, strength in ((1, 3.0), (3, 4.0), (9, 3.0)):
        noise = random.normal(0, strength, (size[1] // scale, size[0] // scale)).astype(np.float32)
        pixels += np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC))[
            ..., None
        ]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _find_top_class(workload: Workload) -> None:
    """Run the model directly, with torchvision's preprocessing. This also fetches its weights."""
    import timm
    import torch

    from bench.peers import common

    model = workload.model
    if model.spec.startswith("timm/"):
        module = timm.create_model(f"hf-hub:{model.spec}", pretrained=True)
        torch.save(module.state_dict(), model.weights)
    batch = common.to_tensor(workload.photo.read_bytes(), model.name)[None]
    _, classes = common.top5(common.load_model(model.name, model.weights), batch, model.name)
    workload.top_class_file.write_text(str(classes[0, 0]))


def _convert_by_hand(model: Model) -> None:
    # Importing pixrelay_predictor has switched OpenVINO's telemetry off.
    import openvino
    import torch

    from bench.peers import common

    example = torch.zeros(1, 3, 224, 224)
    module = common.load_model(model.name, model.weights)
    converted = openvino.convert_model(torch.export.export(module, (example,)))
    openvino.save_model(converted, model.openvino_xml, compress_to_fp16=False)


def _optimize(model: Model, precision: str, *flags: str) -> None:
    if not (folder := model.folder(precision)).exists():
        argv = [PIXRELAY, "optimize", f"--model={model.spec}", f"--output={folder}", *flags]
        subprocess.run(argv, check=True)
