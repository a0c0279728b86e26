"""All that needs the network or takes long, done before a run and kept for the next."""

import json
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image

from bench import venvs
from bench.contestants import PIXRELAY, model_flags
from bench.run import Plan
from bench.workloads import INPUTS, LARGE_PHOTO, NEAR_EMPTY, PHOTO, SHELF_PHOTO, Model

NEEDS_PHOTOS = ("int8", "optimized")  # the builds


def prepare(plan: Plan, calibration: Path | None) -> None:
    INPUTS.mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys(c.venv for c in plan.contestants if c.venv):
        venvs.ensure(name)
    if not LARGE_PHOTO.exists():
        large_photo().save(LARGE_PHOTO, quality=90)
    if not SHELF_PHOTO.exists():
        from bench.shelf import stocked  # it imports torch

        stocked(large_photo(), Image.open(PHOTO)).save(SHELF_PHOTO, quality=90)
    to_convert = {}
    for workload, lineup in plan.lineups.items():
        if not workload.answer_file.exists():
            from bench.references import right_answer  # it imports torch

            workload.answer_file.write_text(json.dumps(right_answer(workload)))
        for contestant in lineup:
            if contestant.folder:
                _optimize(workload.model, contestant.folder, calibration)
            elif contestant.kind == "ours" and workload.model != NEAR_EMPTY:  # which is not cached
                to_convert[workload.model] = None
    for model in to_convert:
        print(f"Filling the conversion cache for {model.name}", flush=True)
        subprocess.run(
            [PIXRELAY, "check", *model_flags(model)], check=True, stdout=subprocess.DEVNULL
        )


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


def _optimize(model: Model, build: str, calibration: Path | None) -> None:
    if (folder := model.folder(build)).exists():
        return
    flags = ["--int8"] if build == "int8" else []
    if build in NEEDS_PHOTOS:
        flags.append(f"--calibration={calibration}")
        flags += [f"--min-agreement={model.min_agreement}"] if model.min_agreement else []
    subprocess.run(
        [PIXRELAY, "optimize", *model_flags(model), f"--output={folder}", *flags], check=True
    )
