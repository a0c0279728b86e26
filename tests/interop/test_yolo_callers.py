"""Ultralytics' own client, and the example for supervision, beside the same exports run locally."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pixrelay.imaging import run_lengths
from tests.support.references import run_reference
from tests.support.services import ROOT, run, running, transformer_for

pytestmark = pytest.mark.large

CALLERS = Path(__file__).with_name("yolo_callers.py")
EXPORTER = ROOT / "tests/predictor/ultralytics_reference.py"
EXPORTS = {
    "detect.onnx": ("detect", {"model": "yolo11n", "dynamic": True}),
    "segment.onnx": ("segment", {"model": "yolo11n-seg"}),
    "pose.onnx": ("pose", {"model": "yolo11n-pose"}),
}
PHOTO = "photo.png"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolo")
    Image.open(ROOT / "examples/coffee.jpg").save(folder / PHOTO)
    # The seeded models are scaled to these. To one photo alone, they would react too sharply.
    for size in (256, 256), (333, 517):
        Image.open(folder / PHOTO).resize(size).save(folder / f"{size[0]}.png")
    modest = {"branches": {"cv3": (-2, 0.3)}}  # scores that round to 1 would tie
    exports = [{"file": file, **options, **modest} for file, (_, options) in EXPORTS.items()]
    run_reference(EXPORTER, json.dumps(exports), folder=folder)
    return folder


@pytest.fixture(scope="module")
def fronts(folder):
    """Each export under its task's name, from the cache, and `optimized` from a folder."""
    done = run("optimize", "--model", folder / "segment.onnx", "--output", folder / "optimized")
    assert done.returncode == 0, done.stderr
    models = [f"--model={task}={folder / file}" for file, (task, _) in EXPORTS.items()]
    assert (done := run("check", *models)).returncode == 0, done.stderr
    with (
        running("predictor", *models, f"--model=optimized={folder / 'optimized'}") as predictor,
        transformer_for(predictor, "grpc-v2") as transformer,
    ):
        assert predictor.log.count("using the verdict") == len(EXPORTS)
        yield predictor, transformer


def call(folder, function, calls):
    return run_reference(CALLERS, function, json.dumps(calls), folder=folder)


def assert_same(ours, theirs, task, *, pixels, score, overlap):
    """Boxes whose scores nearly tie may change places."""
    assert len(ours["boxes"]) == len(theirs["boxes"]) >= 3
    details = {"masks": task == "segment", "keypoints": task == "pose"}
    assert {key: bool(ours[key]) for key in details} == details
    for at, box in enumerate(theirs["boxes"]):
        is_other = np.array(ours["names"]) != theirs["names"][at]
        apart = np.abs(np.subtract(ours["boxes"], box)).max(1) + is_other
        # Boxes that were cut to the photo's edges may coincide.
        own = (apart + 10 * np.abs(np.subtract(ours["scores"], theirs["scores"][at]))).argmin()
        assert ours["names"][own] == theirs["names"][at]
        assert ours["scores"][own] == pytest.approx(theirs["scores"][at], abs=score)
        assert ours["boxes"][own] == pytest.approx(box, abs=pixels)
        if task == "segment":
            assert run_lengths.overlap(ours["masks"][own], theirs["masks"][at]) > overlap
        if task == "pose":
            np.testing.assert_allclose(ours["keypoints"][own], theirs["keypoints"][at], atol=pixels)


def test_ultralytics_gets_the_results_of_its_local_run(folder, fronts):
    servers = [url for each in fronts for url in (each.url, f"grpc://{each.grpc_host}")]
    served = [(file, task, task) for file, (task, _) in EXPORTS.items()]
    served.append(("segment.onnx", "segment", "optimized"))
    calls = [
        (PHOTO, model, task, {})
        for file, task, name in served
        for model in (file, *(f"{server}/{name}" for server in servers))
    ]
    results = iter(call(folder, "ultralytics", calls))
    for _, task, _ in served:
        local = next(results)
        for _ in servers:
            assert_same(next(results), local, task, pixels=0.02, score=1e-4, overlap=0.995)


def test_the_example_gives_supervision_what_ultralytics_does(folder, fronts):
    tasks = [task for task, _ in EXPORTS.values()]
    ours = call(folder, "example", [(PHOTO, fronts[1].url, t, f"{t}.jpg") for t in tasks])
    local = [(PHOTO, file, task, {"rect": False}) for file, (task, _) in EXPORTS.items()]
    for task, own, theirs in zip(tasks, ours, call(folder, "ultralytics", local), strict=True):
        assert_same(own, theirs, task, pixels=0.02, score=1e-4, overlap=0.95)
        drawn, photo = (np.asarray(Image.open(folder / f), int) for f in (f"{task}.jpg", PHOTO))
        assert (np.abs(drawn - photo).max(2) > 40).mean() > 0.01
