"""All that needs the network or takes long, done before a run and kept for the next."""

import subprocess
from pathlib import Path

import numpy as np
from PIL import Image

from bench import venvs
from bench.contestants import PIXRELAY
from bench.run import Plan
from bench.workloads import CACHE, INPUTS, LARGE_PHOTO, PHOTO, Model, Workload
from pixrelay.settings import PredictorSettings
from pixrelay_predictor import loading
from pixrelay_predictor.loading.specs import model_specs


def prepare(plan: Plan, calibration: Path | None) -> None:
    INPUTS.mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys(c.venv for c in plan.contestants if c.venv):
        venvs.ensure(name)
    if not LARGE_PHOTO.exists():
        large_photo().save(LARGE_PHOTO, quality=90)
    for workload in plan.workloads:
        if not workload.top_class_file.exists():
            _find_top_class(workload)
        for contestant in plan.entrants(workload):
            if contestant.folder:
                _optimize(workload.model, contestant.folder, calibration)
    if any(contestant.kind == "ours" for contestant in plan.contestants):
        for model in dict.fromkeys(workload.model for workload in plan.workloads):
            # This fetches it, and fills the conversion cache.
            settings = PredictorSettings(model=(model.spec,), task=model.task, cache_dir=CACHE)
            loading.load(*model_specs(settings))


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


def _optimize(model: Model, precision: str, calibration: Path | None) -> None:
    if not (folder := model.folder(precision)).exists():
        flags = ["--int8", f"--calibration={calibration}"] if precision == "int8" else []
        argv = [PIXRELAY, "optimize", f"--model={model.spec}", f"--output={folder}", *flags]
        subprocess.run(argv, check=True)
