"""Which engine serves an ONNX file, against torch or values that are worked out by hand."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from pixrelay.errors import StartupError
from pixrelay.settings import ModelSettings
from pixrelay_predictor import loading
from pixrelay_predictor.loading import subprocess
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.optimize import optimize
from tests.predictor.small_models import load, run
from tests.predictor.test_onnx import IMAGES, written

pytestmark = pytest.mark.warm_starts
NEGATES = "g (float[n,2] x) => (float[n,2] y) { y = Neg(x) }"
CROPS = "g (float[4] x) => (float[a] y) <int64[2] p = {-1, -1}> { y = Pad(x, p) }"
ANTIALIASES = 'Resize<mode="linear", exclude_outside=1, antialias=1>(x, , , to)'
TO = "to = Constant<value = int64[4] {1, 1, 4, 4}>()"
SQUASHED = "{size: [32, 64], mode: squash, mean: 0, std: 1}"


@pytest.mark.parametrize("graph", [NEGATES, CROPS])
def test_a_verdict_is_kept_for_the_same_file_only(tmp_path, monkeypatch, graph):
    first = load(file := written(tmp_path, graph), cache_dir=tmp_path).info
    monkeypatch.setattr(subprocess, "start", lambda pipe: 1 / 0)
    second = load(file, cache_dir=tmp_path).info
    assert (second, second.origins) == (first, first.origins)
    with pytest.raises(StartupError, match="division"):
        load(written(tmp_path, IMAGES), cache_dir=tmp_path)


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, caplog):
    load(file := written(tmp_path, NEGATES), cache_dir=tmp_path)
    (entry,) = tmp_path.glob("*.json")
    entry.write_text("{}")
    for cache in (tmp_path, file / "cache"):
        assert run(load(file, cache_dir=cache), np.float32([[1, 2]]))["y"].tolist() == [[-1, -2]]
    assert "can't keep the verdict" in caplog.text


def test_a_qoperator_file_is_analysed_and_served_on_onnx_runtime(tmp_path, caplog):
    graph = """g (float[1,3,32,32] x) => (float[1,3] y) <float s = {0.02}, uint8 z = {128},
        float half = {0.5}> {
        centred = Sub(x, half) q = QuantizeLinear(centred, s, z)
        p = com.microsoft.QLinearGlobalAveragePool(q, s, z, s, z)
        d = DequantizeLinear(p, s, z) f = Flatten(d) y = Sigmoid(f) }"""
    model = load(written(tmp_path, graph, '"" : 17, "com.microsoft" : 1'), task="classification")
    assert (model.info.platform, model.info.scores) == ("onnxruntime", "none")
    assert model.info.recipe.mean == (0, 0, 0)
    assert "QLinearGlobalAveragePool" in caplog.text
    images = torch.rand(2, 3, 1, 1).repeat(1, 1, 32, 32)
    expected = (images.mean((2, 3)) - 0.5).sigmoid()
    np.testing.assert_allclose(run(model, images.numpy())["y"], expected, atol=0.01)


@pytest.mark.parametrize(
    ("operator", "pool"),
    [
        ("AveragePool<kernel_shape=[3,3], count_include_pad=1", nn.AvgPool2d(3, 2, 1, True)),
        ("MaxPool<kernel_shape=[2,2]", nn.MaxPool2d(2, 2, 1, ceil_mode=True)),
    ],
)
def test_pooling_with_ceil_mode_and_padding_is_right_at_every_size(tmp_path, operator, pool):
    graph = f"""g (float[1,1,h,w] x) => (float[1,1,a,b] y) {{
        y = {operator}, strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x) }}"""
    model = load(written(tmp_path, graph))
    assert model.info.platform == "onnxruntime"
    for side in (3, 4, 5):
        images = torch.arange(1.0, side * side + 1).view(1, 1, side, side)
        np.testing.assert_allclose(run(model, images.numpy())["y"], pool(images), rtol=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        f"{{ {TO} y = {ANTIALIASES} }}",
        f"""<bool yes = {{1}}> {{ {TO} y = If(yes) <
            then_branch = a () => (float[1,1,4,4] t) {{ t = {ANTIALIASES} }},
            else_branch = b () => (float[1,1,4,4] e) {{ e = Resize(x, , , to) }}> }}""",
        f"""{{ y = local.Halve<soft=1>(x) }} <domain: "local", opset_import: ["" : 18]>
            Halve<soft>(x) => (y) {{ {TO}
            y = Resize<mode="linear", exclude_outside=1, antialias: int = @soft>(x, , , to) }}""",
    ],
    ids=["graph", "branch", "function"],
)
def test_an_operator_that_is_known_to_differ_is_found_anywhere(tmp_path, body):
    graph = f"g (float[1,1,8,8] x) => (float[1,1,4,4] y) {body}"
    model, images = load(written(tmp_path, graph, '"" : 18, "local" : 1')), torch.rand(1, 1, 8, 8)
    assert "antialiasing" in model.info.origins["engine"]
    expected = nn.functional.interpolate(images, 4, mode="bilinear", antialias=True)
    np.testing.assert_allclose(run(model, images.numpy())["y"], expected, atol=1e-6)


def test_a_file_that_kills_openvino_is_served_on_onnx_runtime(tmp_path):
    """Its pads are computed, so the table of operators can't see that they crop."""
    graph = "g (float[3] x) => (float[a] y) <int64[2] q = {4, -2}> { p = Neg(q) y = Pad(x, p) }"
    model = load(file := written(tmp_path, graph))
    assert model.info.platform == "onnxruntime"
    assert run(model, np.float32([1, 2, 3]))["y"].tolist() == [0]
    with pytest.raises(StartupError, match="serve it with --engine onnxruntime"):
        load(file, engine="openvino")


def test_col2im_with_sizes_as_inputs_gets_a_message(tmp_path):
    graph = """g (float[1,5,5] x, int64[2] image, int64[2] block) => (float[1,1,5,5] y) {
        y = Col2Im(x, image, block) }"""
    with pytest.raises(StartupError, match=r"fails on|SIG"):
        load(written(tmp_path, graph), engine="openvino")


def test_a_crash_of_the_child_is_named():
    with pytest.raises(subprocess.CrashError, match="SIGABRT"):
        subprocess.in_subprocess(os.abort)


def test_a_file_that_onnx_runtime_gets_wrong_needs_openvino_by_name(tmp_path, caplog):
    graph = """g (float[1,1,5] x) => (float[1,1,3] y) {
        y = AveragePool<auto_pad="SAME_UPPER", dilations=[2], kernel_shape=[3], strides=[2]>(x) }"""
    with pytest.raises(StartupError, match=r"ONNX Runtime can't run it.*--engine openvino"):
        load(file := written(tmp_path, graph, '"" : 19'))
    model = load(file, engine="openvino")
    assert run(model, np.float32([[[1, 2, 3, 4, 5]]]))["y"].tolist() == [[[2, 3, 4]]]
    assert "nothing has checked" in caplog.text
    with pytest.raises(StartupError, match=r"nothing has checked.*--engine openvino"):
        optimize(ModelSettings(model=(str(file),)), tmp_path / "out", None, 0)


def test_wide_integers_are_optimized_only_for_one_who_asks_for_openvino(tmp_path):
    file = str(written(tmp_path, "g (int64[n,2] x) => (int64[n,2] y) { y = Add(x, x) }"))
    with pytest.raises(StartupError, match=r"x is INT64.*--engine openvino"):
        optimize(ModelSettings(model=(file,)), folder := tmp_path / "out", None, 0)
    assert not folder.exists()
    optimize(ModelSettings(model=(file,), engine="openvino"), folder, None, 0)
    assert run(load(folder), np.int64([[3, -4]]))["y"].tolist() == [[6, -8]]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("int64", np.int64([[2**40 + 1, -3]])),
        ("double", np.float64([[1 + 2**-40, 1e300]])),
        ("string", np.array([["é".encode(), b"b"]], object)),
    ],
)
def test_types_that_openvino_would_narrow_stay_exact(tmp_path, kind, values):
    model = load(written(tmp_path, f"g ({kind}[n,2] x) => ({kind}[n,2] y) {{ y = Identity(x) }}"))
    assert model.info.platform == "onnxruntime"
    assert run(model, values)["y"].tolist() == values.tolist()


def test_lanes_on_onnx_runtime_keep_their_own_answers(tmp_path):
    model = load(written(tmp_path, NEGATES), engine="onnxruntime")
    rows = np.frombuffer(b"\0" + np.arange(128, dtype=np.float32).tobytes(), np.float32, offset=1)
    rows = rows.reshape(64, 2)  # unaligned and read-only, as a body may be
    with ThreadPoolExecutor(model.engine.lanes) as lanes:
        answers = lanes.map(lambda i: run(model, rows[i : i + 1], alone=i % 3 == 0), range(64))
    np.testing.assert_array_equal(np.concatenate([each["y"] for each in answers]), -rows)
    assert run(model, rows[:0])["y"].shape == (0, 2)


def test_a_setting_that_an_engine_cannot_follow_is_refused(tmp_path):
    with pytest.raises(StartupError, match="runs only ONNX files"):
        load("torchvision:resnet18", engine="onnxruntime")
    with pytest.raises(StartupError, match=r"Pad may crash.*--engine onnxruntime"):
        load(file := written(tmp_path, CROPS), engine="openvino")
    with pytest.raises(StartupError, match="leave --precision BF16 out"):
        load(file, precision="BF16")
    with pytest.raises(StartupError, match="--device cuda:99"):
        loading.load(*model_specs(ModelSettings(model=(str(file),), device="cuda:99")))


def detector(folder, second="orig_target_sizes", order="0, 1, 0, 1"):
    """As D-FINE's export does, it scales its box by the second input."""
    graph = f"""g (float[n,3,32,64] images, int64[n,2] {second})
        => (int64[n,1] labels, float[n,1,4] boxes, float[n,1] scores)
        <float[1,1,4] box = {{0.5, 0.25, 0.75, 0.75}}, int64[1,4] order = {{{order}}}> {{
        sizes = Cast<to=1>({second}) sides = Gather<axis=1>(sizes, order) boxes = Mul(box, sides)
        flat = Flatten(images) axis = Constant<value_ints=[1]>() mean = ReduceMean(flat, axis)
        scores = Sigmoid(mean) whole = Ceil(scores) labels = Cast<to=7>(whole) }}"""
    return written(folder, graph)


@pytest.mark.parametrize(
    ("order", "engine"), [("0, 1, 0, 1", "openvino"), ("1, 0, 1, 0", "onnxruntime")]
)
def test_a_detectors_size_input_is_filled_in_the_order_that_it_shows(tmp_path, order, engine):
    model = load(detector(tmp_path, order=order), recipe=SQUASHED, engine=engine)
    assert (model.info.task, model.info.platform) == ("detection", engine)
    boxes = run(model, np.zeros((2, 3, 32, 64), np.float32))["boxes"]
    assert boxes.tolist() == [[[32, 8, 48, 24]]] * 2


@pytest.mark.parametrize("settings", [{}, {"task": "raw", "recipe": SQUASHED}])
def test_a_raw_detector_still_takes_its_size(tmp_path, settings):
    model = load(detector(tmp_path), **settings)
    boxes = run(model, np.zeros((1, 3, 32, 64), np.float32), np.int64([[400, 200]]))["boxes"]
    assert boxes.tolist() == [[[200, 50, 300, 150]]]


@pytest.mark.parametrize("options", [{"second": "scale"}, {"order": "0, 0, 1, 1"}])
def test_a_detector_with_an_input_that_we_cannot_fill_needs_a_hook(tmp_path, options):
    with pytest.raises(StartupError, match="in a hook"):
        load(detector(tmp_path, **options), recipe=SQUASHED, task="detection")


def test_a_pixel_mask_is_all_ones_unless_the_recipe_pads(tmp_path):
    graph = """g (float[n,3,h,w] pixel_values, int64[n,h,w] pixel_mask) => (float[n,3] y)
        <int64[1] depth = {1}, int64[2] sides = {2, 3}> {
        mask = Cast<to=1>(pixel_mask) deep = Unsqueeze(mask, depth) seen = Mul(pixel_values, deep)
        y = ReduceMean<keepdims=0>(seen, sides) }"""
    settings = {"task": "classification", "scores": "none"}
    model = load(file := written(tmp_path, graph), recipe=SQUASHED, **settings)
    images = np.random.default_rng(0).random((2, 3, 20, 30), np.float32)
    np.testing.assert_allclose(run(model, images)["y"], images.mean((2, 3)), atol=1e-6)
    assert model.info.platform == "openvino"
    assert len(load(file, recipe="{mode: pad, mean: 0, std: 1}", **settings).info.inputs) == 2
