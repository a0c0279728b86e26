"""torchvision's detectors with their backbones and heads on OpenVINO, against torchvision alone."""

import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

from pixrelay.errors import StartupError
from pixrelay.process import cgroups
from pixrelay.serving import account
from pixrelay.settings import MIB, ModelSettings, ServerSettings
from pixrelay_predictor import loading
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.loading.memory import estimate
from pixrelay_predictor.loading.model_memory import ModelMemory
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.openvino.capture import capture
from pixrelay_predictor.openvino.feature_maps import channels_last
from pixrelay_predictor.pytorch.box_pooling import BoxPooling
from pixrelay_predictor.pytorch.detector_parts import OnEngine
from tests.predictor import detectors
from tests.predictor.small_models import load, run
from tests.support.spatial import photos

pytestmark = pytest.mark.warm_starts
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


@pytest.mark.parametrize(("spare", "engine"), [(1 << 20, "torch"), (30 << 20, "openvino")])
def test_a_small_container_gets_one_lane_or_else_torch(monkeypatch, spare, engine):
    monkeypatch.setattr(cgroups, "memory_limit", lambda: (1 << 30) + spare)
    model = load(f"{CODE}:faster_rcnn")
    assert model.info.platform == engine
    assert model.engine.lanes == 1 or "more memory" in model.info.origins["engine"]
    assert_torchvisions_boxes(model, "faster_rcnn")


def test_fewer_bits_keep_the_boxes_in_fp32():
    model = load(f"{CODE}:faster_rcnn", precision="BF16")
    outputs = run(model, *model.sample.values())
    assert (model.info.platform, outputs["boxes"].dtype) == ("openvino", np.float32)
    assert outputs["scores"].max() > 0


def test_asking_for_openvino_refuses_what_would_stay_on_torch():
    with pytest.raises(StartupError, match=r"reads tensor values; serve it with --engine torch"):
        load(f"{CODE}:dims_bright_photos", engine="openvino")


def test_a_repositorys_version_is_captured_in_another_process(tmp_path, monkeypatch):
    monkeypatch.delattr("openvino.convert_model")  # in this one
    settings = ModelSettings(model=(f"{CODE}:faster_rcnn",), device="cpu", cache_dir=tmp_path)
    model = loading.load(spec := replace(*model_specs(settings), version="1", is_only_model=False))
    assert model.info.platform == "openvino"
    model.start_tuning().join()
    assert_torchvisions_boxes(model, "faster_rcnn")

    # A thin photo that comes first after a reload must not set the scales of the maps.
    model = loading.load(replace(spec, is_reload=True))
    run(model, np.ones((1, 3, 12, 160), np.float32))
    assert_torchvisions_boxes(model, "faster_rcnn")

    # --memory-limit decides the engine and the lanes, and half of it stays free for other models.
    need, memory = estimate(spec), ModelMemory(ServerSettings(memory_limit=64 << 30))
    activations = need.peak - need.kept
    assert activations > 10 * MIB
    for photos_that_fit, platform_and_lanes in ((0.5, ("torch", ANY)), (5, ("openvino", 1))):
        free = need.kept + photos_that_fit * activations
        monkeypatch.setattr(account, "left_for_loads", lambda _, free=free: free)
        model = memory.load(spec, need)
        assert (model.info.platform, model.engine.lanes) == platform_and_lanes


def test_winograds_form_gives_torchs_maps_at_any_size():
    torch.manual_seed(0)
    layers = nn.Conv2d(128, 128, 3, 1, 1), nn.ReLU(), nn.Conv2d(128, 4, 1)
    module = nn.Sequential(*layers).requires_grad_(False)
    example = {"maps": np.zeros((1, 128, 3, 3), np.float32)}
    graph = capture(module, example, [(-1, 128, -1, -1)], trace=True)
    graph = channels_last(graph, [(1, 128, 40, 40)], winograd=True)
    kinds = {node.get_type_name() for node in graph.get_ops()}
    assert "Convolution" not in kinds or platform.machine() != "x86_64"
    part = OnEngine(OpenVinoEngine(graph, ["maps"], "FP32", None), None)
    for rows, height, width in (
        (1, 8, 12),
        (3, 7, 7),
        (2, 13, 6),
        (1, 1, 1),
        (0, 7, 7),
        (1, 2, 21),
    ):
        maps = torch.randn(rows, 128, height, width)
        torch.testing.assert_close(part(maps), module(maps), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("names", "bins", "ratio"), [("01", 7, 2), ("1", (3, 5), 1)])
def test_boxes_are_pooled_as_torchvision_pools_them(names, bins, ratio):
    """Some lie partly outside their image, and some are smaller than a pixel of the maps."""
    torch.manual_seed(0)
    features = {"0": torch.randn(3, 5, 40, 48), "1": torch.randn(3, 5, 20, 24)}
    corners, sides = 400 * torch.rand(200, 2) - 30, 400 * torch.rand(200, 2) ** 3
    boxes = [*torch.cat([corners, corners + sides], 1).split([120, 0, 80])]
    arguments = features, boxes, [(320, 384)] * 3
    theirs = (pool := MultiScaleRoIAlign([*names], bins, ratio))(*arguments)
    torch.testing.assert_close(BoxPooling(pool)(*arguments), theirs, rtol=0, atol=1e-4)
