"""Measures an optimized folder against its FP32 folder, on photos that `optimize` never saw.

    python -m bench.agreement FP32_FOLDER FOLDER PHOTOS --count 100 --min-agreement 0.95

It loads both as `serve` does, but starts no server. FP32's answers are kept beside its folder, so
they are computed once. With --max-drop, the photos must be named WNID_*.JPEG, as ImageNet's are.
"""

import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.protocol.request import Reply
from pixrelay.settings import ModelSettings, ServerSettings
from pixrelay.tasks import task_of
from pixrelay_predictor.loading import load
from pixrelay_predictor.loading.specs import model_specs

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def answers_of(folder: Path, photos: list[Path]):
    """Returns the model's info, its answers, and its CPU time for a photo."""
    model = load(*model_specs(ModelSettings(model=(str(folder),))))
    info, preprocessor = model.info, Preprocessor(ServerSettings.max_pixels)
    options = task_of(info).agreement(info).options
    task = task_of(info)({name: str(value) for name, value in options.items()})

    def answer(photo: Path):
        pixels, placement = preprocessor.prepare(photo.read_bytes(), info.recipe)
        inputs = {info.inputs[0].name: normalise(pixels, info.recipe)[None]}
        outputs = model.engine.run(inputs, alone=False)
        return task.answers(Reply(info, outputs, placements={0: placement}))[0]

    started = time.process_time()
    with ThreadPoolExecutor(model.engine.lanes) as lanes:
        answers = list(lanes.map(answer, photos))
    return info, answers, (time.process_time() - started) / len(photos)


def kept_answers(folder: Path, photos: list[Path]):
    """FP32's answer and CPU time for each photo. Only those that are missing are computed."""
    file = folder.with_name(f"{folder.name}-answers.pickle")
    is_current = file.exists() and file.stat().st_mtime > (folder / "pixrelay.json").stat().st_mtime
    kept = pickle.loads(file.read_bytes()) if is_current else {}
    if missing := [photo for photo in photos if photo not in kept]:
        _, answers, seconds = answers_of(folder, missing)
        kept |= {photo: (answer, seconds) for photo, answer in zip(missing, answers, strict=True)}
        file.write_bytes(pickle.dumps(kept))
    return zip(*(kept[photo] for photo in photos), strict=True)


def top_1(answers: list, photos: list[Path]) -> float:
    from timm.data import ImageNetInfo

    wnids = ImageNetInfo().label_names()
    pairs = zip(answers, photos, strict=True)
    return sum(photo.name.startswith(wnids[top["index"]]) for (top, *_), photo in pairs) / len(
        photos
    )


@click.command(help=__doc__)
@click.argument("fp32", type=FOLDER)
@click.argument("folder", type=FOLDER)
@click.argument("photos", type=FOLDER)
@click.option("--count", default=500, help="How many of the photos, drawn at random with a seed.")
@click.option("--min-agreement", default=0.9)
@click.option("--max-drop", type=float, help="Of top-1 accuracy; 0.01 is one point.")
def main(fp32, folder, photos, count, min_agreement, max_drop):
    files = sorted(file.resolve() for file in photos.iterdir())
    random.Random(0).shuffle(files)
    files = files[:count]
    expected, fp32_seconds = kept_answers(fp32.resolve(), files)
    info, answers, seconds = answers_of(folder, files)
    agreement = task_of(info).agreement(info)
    for pair in zip(expected, answers, strict=True):
        agreement.add(*pair)
    print(f"Agreement on {len(files)} photos: {(figure := agreement.figure())}")
    slow = sum(fp32_seconds) / len(files)
    print(f"CPU time with decoding: {seconds * 1e3:.0f} ms a photo, and {slow * 1e3:.0f} in FP32")
    drop = 0
    if max_drop is not None:
        before, after = top_1(expected, files), top_1(answers, files)
        print(f"Top-1: {after:.4f}, and {before:.4f} in FP32")
        drop = before - after - max_drop
    if not figure.value >= min_agreement or drop > 1e-9:
        raise click.ClickException("a bound was missed")


if __name__ == "__main__":
    main()
