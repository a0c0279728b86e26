"""ONNX files from torch's exporter, against the modules that they were made from."""

import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.export import Dim

from pixrelay.errors import StartupError
from tests.predictor.fresh_process import load_afresh
from tests.predictor.small_models import PHOTO, Function, contract, convnet, load, our_tensor, run
from tests.support import services
from tests.support.requests import ok

pytestmark = pytest.mark.warm_starts
FREE_ROWS, FREE_SIZES = {0: Dim("n")}, {0: Dim("n"), 2: Dim.AUTO, 3: Dim.AUTO}
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMAGES = "g (float[n,3,8,8] x) => (float[n,3,1,1] y) { y = GlobalAveragePool(x) }"
BATCH_NORM_IN_TRAINING = """g (float[1,2,4,4] x) => (float[1,2,4,4] y) <float[2] c = {1, 1}> {
    y, mean, variance = BatchNormalization<training_mode=1>(x, c, c, c, c) }"""
IN_TRAINING = "saved in training mode"
DROPOUT_IN_TRAINING = """g (float[n,2] x) => (float[n,2] y) <float r = {0.5}, bool on = {1}> {
    y = Dropout(x, r, on) }"""


def export(folder, module, shape=(2, 3, 224, 224), free=None, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            *(module.eval(), (torch.rand(shape),), file := folder / "net.onnx"),
            **{"input_names": ["photos"], "output_names": ["scores"], **options},
            dynamic_shapes=free and (free,),
            dynamo=True,
            verbose=False,
        )
    return file


def written(folder, graph, opsets='"" : 18'):
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> {graph}")
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def assert_agrees(model, module, images):
    expected = module(images).detach()
    np.testing.assert_allclose(run(model, images.numpy())["scores"], expected, atol=1e-4)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    module = torchvision.models.resnet18(num_classes=4).eval()
    return module, export(tmp_path_factory.mktemp("resnet"), module, free=FREE_ROWS)


def test_a_resnet_with_external_data_runs_row_by_row(resnet):
    module, file = resnet
    assert file.with_suffix(".onnx.data").stat().st_size > 10 * file.stat().st_size
    model = load(file, recipe="imagenet")
    assert (model.info.name, model.info.platform, model.engine.rows) == ("net", "openvino", 1)
    assert contract(model.info.inputs) == {"photos": "FP32 [-1, 3, 224, 224]"}
    assert model.info.recipe.model_dump(include={*IMAGENET}) == IMAGENET
    assert_agrees(model, module, torch.randn(3, 3, 224, 224))


def test_it_needs_no_torch(resnet, tmp_path):
    module, file = resnet
    loaded = load_afresh(file.parent, tmp_path)
    assert not {"torch", "onnx", "onnxruntime"} & {*loaded["modules"]}  # the last two: its child's
    expected = module(torch.ones(1, 3, 224, 224)).detach()
    np.testing.assert_allclose(loaded["output"], expected, atol=1e-4)


@pytest.mark.large  # test_detectors.py and test_recipe_rule.py optimize smaller files
def test_it_is_optimized_and_served(resnet, tmp_path):
    module, file = resnet
    (labels := tmp_path / "labels.txt").write_text("a\nb\nc\nd\n")
    flags = "--labels", labels, "--recipe", "imagenet"
    done = services.run("optimize", "--model", file, *flags, "--output", tmp_path / "o")
    assert done.returncode == 0, done.stderr
    photo = torchvision.models.ResNet18_Weights.DEFAULT.transforms()(Image.open(PHOTO))
    expected = module(photo[None]).softmax(1)[0].tolist()
    for spec in ((file, *flags, "--engine", "onnxruntime"), (tmp_path / "o",)):
        with services.running("serve", "--model", *spec) as front:
            answer = ok(front.http.post("/serve/net", content=PHOTO.read_bytes()))
        scores = {entry["label"]: entry["score"] for entry in answer}
        assert scores == pytest.approx(dict(zip("abcd", expected, strict=True)), abs=2e-3)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_file_for_one_batch_size_takes_any(tmp_path, rows):
    file = export(tmp_path, convnet(), (rows, 3, 32, 32), external_data=False)
    for engine in ("openvino", "onnxruntime"):
        model = load(file, engine=engine)
        assert model.info.max_batch_size and model.info.platform == engine
        assert_agrees(model, convnet(), torch.randn(7, 3, 32, 32))


def test_free_sizes_stay_free(tmp_path):
    model = load(export(tmp_path, convnet(), free=FREE_SIZES), recipe="imagenet")
    assert model.info.recipe.size == (224, 224)
    for shape in ((1, 3, 224, 224), (3, 3, 50, 90)):
        assert_agrees(model, convnet(), torch.randn(shape))


def test_its_own_softmax_and_normalising_are_not_repeated(tmp_path):
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in IMAGENET.values())
    module = nn.Sequential(Function(lambda x: (x - mean) / std), convnet(), nn.Softmax(1))
    model = load(export(tmp_path, module), task="classification")
    assert model.info.scores == "none"
    tensor = our_tensor(model.info.recipe)
    assert tensor.min() >= 0 and 0.9 < tensor.max() <= 1


def test_photos_wait_for_a_recipe_where_the_default_would_be_wrong(tmp_path):
    module = nn.Sequential(nn.Upsample((64, 64), mode="bilinear"), convnet())
    info = load(export(tmp_path, module)).info
    assert info.recipe is None and "resizes" in info.origins["recipe"]
    file = export(tmp_path, convnet())
    (tmp_path / "preprocessor_config.json").write_text("{}")
    assert load(file).info.recipe is None
    (config := tmp_path / "model.yaml").write_text("recipe: {mean: 0.5, std: 0.5}")
    assert load(file, config=config).info.recipe.mean == (0.5,) * 3


@pytest.mark.parametrize("key", ["Image.BitmapPixelFormat", "imgsz"])
def test_photos_wait_where_the_metadata_describes_them(tmp_path, key):
    model = onnx.load(file := written(tmp_path, IMAGES))
    assert "metadata" not in load(file).info.origins["recipe"]
    onnx.helper.set_model_props(model, {key: "any"})
    onnx.save(model, file)
    info = load(file).info
    assert info.recipe is None and "metadata" in info.origins["recipe"]


def test_an_export_in_the_hubs_layout(tmp_path, monkeypatch):
    (folder := tmp_path / "onnx").mkdir()
    (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
    monkeypatch.chdir(folder)
    assert load(written(folder, IMAGES).name).info.recipe is None
    with pytest.raises(StartupError, match=f"give --model {written(tmp_path, IMAGES)}"):
        load(tmp_path)


def test_a_size_that_it_does_not_take_is_explained(tmp_path):
    (config := tmp_path / "model.yaml").write_text("recipe: {size: 16}")
    with pytest.raises(StartupError, match=r"fails on x FP32 \[1, 3, 16, 16\] \(.*Expected: 8"):
        load(written(tmp_path, IMAGES), config=config)


def test_tensors_keep_the_files_names_and_order(tmp_path):
    graph = """g (float[n,2] z, int32[n,2] a) => (float[n,2] y, float[n,2] b) {
        c = Cast<to=1>(a) y = Sub(z, c) b = Identity(y) }"""
    model = load(written(tmp_path, graph), engine="openvino")
    assert contract(model.info.inputs) == {"z": "FP32 [-1, 2]", "a": "INT32 [-1, 2]"}
    outputs = run(model, np.float32([[5, 7]]), np.int32([[1, 2]]))
    assert [(k, v.tolist()) for k, v in outputs.items()] == [("y", [[4, 5]]), ("b", [[4, 5]])]


def test_rows_that_depend_on_each_other_are_never_joined(tmp_path):
    graph = "g (float[n,2] x) => (float[n,2] y) { y = Softmax<axis=0>(x) }"
    assert load(written(tmp_path, graph)).info.max_batch_size == 0


@pytest.mark.parametrize(
    ("graph", "settings", "message"),
    [
        ("g (float[n,2] x) => (float[n,2] y) { y = Unheard(x) }", {}, "Unheard"),
        ("g (float[n,2] x) => (float[n,2] y) { y = RandomNormalLike(x) }", {}, "nothing random"),
        ("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", {}, "y is a sequence"),
        ("g (int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }", {}, "Div crashes"),
        (BATCH_NORM_IN_TRAINING, {}, IN_TRAINING),
        (BATCH_NORM_IN_TRAINING.replace("1,2,4,4", "n,2"), {}, IN_TRAINING),
        (DROPOUT_IN_TRAINING, {}, IN_TRAINING),
        ("g (float[] x) => (float[] y) { y = Neg(x) }", {}, "no shape for x"),
        ("g (float[n,2] x) => (float[n,2] y) { y = Neg(x) }", {"engine": "torch"}, "ONNX file"),
        ("g (float[n,2] x) => (float[n,2] y) { y = Neg(x) }", {"weights": PHOTO}, "own weights"),
    ],
)
def test_what_is_refused(tmp_path, graph, settings, message):
    with pytest.raises(StartupError, match=message):
        load(written(tmp_path, graph), **settings)


def test_a_file_that_is_not_whole(resnet, tmp_path):
    (copy := tmp_path / "net.onnx").write_bytes(resnet[1].read_bytes())
    with pytest.raises(StartupError, match=r"net\.onnx\.data"):
        load(copy)
    for content in (b"", b"version https://git-lfs", resnet[1].read_bytes()[:5000]):
        copy.write_bytes(content)
        with pytest.raises(StartupError, match="can't read"):
            load(copy)
