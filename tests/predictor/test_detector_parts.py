"""torchvision's detectors with their backbones and heads on OpenVINO, against torchvision alone."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_tensor

from pixrelay.errors import StartupError
from pixrelay.settings import ModelSettings
from pixrelay_predictor import loading
from pixrelay_predictor.loading.specs import model_specs
from tests.predictor import detectors
from tests.predictor.small_models import load, run
from tests.support.spatial import photos

CODE = detectors.__file__


def assert_torchvisions_boxes(model, name, sizes=((128, 96), (90, 150), (160, 40))):
    """From a lone batch, and from lanes that run at once."""
    library = getattr(detectors, name)().eval().requires_grad_(False)
    images = [to_tensor(picture) for _, picture in photos(*sizes)]
    with ThreadPoolExecutor(2) as lanes:
        found = [*lanes.map(lambda image: run(model, image[None].numpy()), images)]
    found.append(run(model, images[0][None].numpy(), alone=True))
    for ours, image in zip(found, [*images, images[0]], strict=True):
        (theirs,) = library([image])
        assert (ours["scores"] > 0).sum() == len(theirs["scores"])
        assert len(theirs["scores"]) > 10 or name == "no_proposals"
        for box, score, label in zip(*(theirs[k][:10].numpy() for k in ours), strict=True):
            is_near = np.abs(ours["boxes"][0] - box).max(1) < 0.01
            is_same = (
                is_near & (ours["labels"][0] == label) & (abs(ours["scores"][0] - score) < 1e-4)
            )
            assert is_same.any()


@pytest.mark.parametrize("name", ["faster_rcnn", "no_proposals", "retinanet", "ssd"])
def test_each_family_finds_torchvisions_boxes_with_no_convolution_on_torch(name):
    model = load(f"{CODE}:{name}")
    assert model.info.platform == "openvino"
    assert_torchvisions_boxes(model, name, *[[(128, 96)] * 2] * (name == "ssd"))
    sample = next(iter(model.sample.values()))
    with torch.profiler.profile() as profile:
        run(model, sample)
    operations = {event.name for event in profile.events()}
    assert "aten::stack" in operations and "aten::convolution" not in operations


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("turns_portraits", "its backbone disagrees with torch on [1, 3, 128, 96]"),
        ("dims_bright_photos", "its backbone reads tensor values"),
        ("reaches_into_its_backbone", "out_channels"),
    ],
)
def test_a_backbone_that_no_graph_can_replace_stays_on_torch(name, reason):
    model = load(f"{CODE}:{name}")
    assert model.info.platform == "torch"
    assert reason in model.info.origins["engine"]
    assert_torchvisions_boxes(model, name)


def test_asking_for_openvino_refuses_what_would_stay_on_torch():
    with pytest.raises(StartupError, match=r"reads tensor values; serve it with --engine torch"):
        load(f"{CODE}:dims_bright_photos", engine="openvino")


def test_a_repositorys_version_is_captured_in_another_process(tmp_path, monkeypatch):
    monkeypatch.delattr("openvino.convert_model")  # in this one
    settings = ModelSettings(model=(f"{CODE}:faster_rcnn",), device="cpu", cache_dir=tmp_path)
    model = loading.load(replace(*model_specs(settings), version="1"))
    assert model.info.platform == "openvino"
    model.start_tuning().join()
    assert_torchvisions_boxes(model, "faster_rcnn")
