"""Repositories as Triton's users have them, against the modules that they were made from."""

import hashlib
import shutil
import warnings

import numpy as np
import onnx.parser
import pytest
import torch
import tritonclient.http
from PIL import Image
from torch import nn
from torchvision import transforms

from pixrelay.errors import StartupError
from pixrelay_predictor.pytorch.jit import restore_jit
from pixrelay_predictor.storage.pbtxt import VersionPolicy, read_pbtxt
from tests.repository.support import IMAGES, add_version, control, index
from tests.support.calls import send
from tests.support.requests import ok
from tests.support.services import ROOT, every_front, running
from tests.torchserve.archives import by_hand

pytestmark = pytest.mark.warm_starts
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
LABELS = "ant", "bee", "cat", "dog"
CONFIGS = {
    "one_photo": """name: "one_photo" platform: "pytorch_libtorch" max_batch_size : 0
        input [{name: "input__0" data_type: TYPE_FP32 dims: [3, 32, 32]
                reshape {shape: [1, 3, 32, 32]}}]
        output [{name: "output__0" data_type: TYPE_FP32 dims: [1, 4, 1, 1]
                 reshape {shape: [1, 4]} label_filename: "labels.txt"}]""",
    "flat": """backend: "onnxruntime" default_model_filename: "net.onnx"
        input {name: "photos", data_type: TYPE_FP32, format: FORMAT_NCHW, dims: [3, 32, 32]
               reshape: {shape: [1, 3, 32, 32]}}
        output {name: "scores" data_type: TYPE_FP32 dims: 4 reshape: {shape: [1, 4]}
                label_filename: "labels.txt"}""",
    "batched": """platform: "onnxruntime_onnx" max_batch_size: 3
        input [{name: "photos" data_type: TYPE_FP32 dims: [3, 32, 32]}]
        output [{name: "scores" data_type: TYPE_FP32 dims: [4] label_filename: "labels.txt"}]
        dynamic_batching {preferred_batch_size: [2]} instance_group [{count: 2 kind: KIND_GPU}]""",
    "by_name": """backend: "pytorch" max_batch_size: 4
        input [{name: "small" data_type: TYPE_FP32 dims: 2},
               {name: "large" data_type: TYPE_FP32 dims: 2}]
        output [{name: "sum__1" data_type: TYPE_FP32 dims: 2}]""",
    "by_place": """backend: "pytorch" max_batch_size: 4
        input [{name: "IN__1" data_type: TYPE_FP32 dims: 2},
               {name: "IN__0" data_type: TYPE_FP32 dims: 2}]
        output [{name: "OUT__1" data_type: TYPE_FP32 dims: 2},
                {name: "OUT__0" data_type: TYPE_FP32 dims: 2}]""",
    "pipeline": 'platform: "ensemble" ensemble_scheduling {step [{model_name: "flat"}]}',
}
HOOK = """
class Preprocess:
    def postprocess(self, data, state, collect, *, request):
        return [{version}, request.version]
"""


class Pair(nn.Module):
    def forward(self, large, small):
        return large - 2 * small, large + 3 * small


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def as_onnx(classifier):
    """Written by hand, since torch's exporter takes seconds to import."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        g (float[1,3,32,32] photos) => (float[1,4] scores) {
            x = Conv(photos, weight, bias) y = GlobalAveragePool(x) scores = Flatten(y) }""")
    for name, tensor in classifier[0].state_dict().items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory, classifier):
    root = tmp_path_factory.mktemp("triton")
    for name, text in CONFIGS.items():
        (root / name / "1").mkdir(parents=True)
        (root / name / "config.pbtxt").write_text(text)
        (root / name / "labels.txt").write_text("\n".join(LABELS))
    with warnings.catch_warnings(action="ignore"):
        jit = restore_jit()
        jit.trace(classifier, torch.rand(1, 3, 32, 32)).save(root / "one_photo/1/model.pt")
        for name in ("by_name", "by_place"):
            jit.trace(Pair(), (torch.rand(1, 2),) * 2).save(root / name / "1/model.pt")
    onnx.save(as_onnx(classifier), root / "flat/1/net.onnx")
    shutil.copy(root / "flat/1/net.onnx", root / "batched/1/model.onnx")

    for name in ("python", "code", "archive"):
        (root / name / "1").mkdir(parents=True)
    (root / "python/1/model.py").write_text("class TritonPythonModel: pass")
    shutil.copy(ROOT / "tests/support/tiny.py", root / "code/1/model.py")
    (root / "code/config.yaml").write_text("model: model.py:NearestColour")
    handler = "def handle(rows, context): return rows and [len(row['body']) for row in rows]"
    by_hand(root / "archive/1/model.mar", {"h.py": handler}, modelVersion="2.5")
    by_hand(root / ".mar", {"h.py": handler, "model.pt": "", "model.py": ""})
    shutil.unpack_archive(root / ".mar", root / "unpacked/1", "zip")
    shutil.copy(root / "one_photo/1/model.pt", root / "batched/1")  # of another back end
    (add_version(root, 1, "misplaced") / "config.pbtxt").write_text("max_batch_size: 2")
    (add_version(root, 1, "misspelt") / "config.yml").write_text("labels: [a, b, c]")
    return root


@pytest.fixture(scope="module")
def fronts(models):
    flags = "--model-repository", models, "--model-control", "explicit", "--load-model", "*"
    flags += "--exit-on-error", "false", "--recipe", "imagenet"
    with running("predictor", *flags) as predictor, every_front(predictor) as fronts:
        yield fronts


def infer(front, model, outputs=None, **inputs):
    tensors = [
        tritonclient.http.InferInput(name, array.shape, "FP32").set_data_from_numpy(array)
        for name, array in inputs.items()
    ]
    with tritonclient.http.InferenceServerClient(front.host) as client:
        return client.infer(model, tensors, outputs=outputs)


@pytest.mark.parametrize("way", ["predictor", "grpc-v2", "v2"])
@pytest.mark.parametrize(
    ("model", "names", "given", "returned"),
    [
        ("one_photo", ("input__0", "output__0"), (3, 32, 32), (1, 4, 1, 1)),
        ("flat", ("photos", "scores"), (3, 32, 32), (4,)),
        ("batched", ("photos", "scores"), (5, 3, 32, 32), (5, 4)),
    ],
)
def test_tensors_have_the_configs_names_and_shapes(
    fronts, classifier, way, model, names, given, returned
):
    photos = np.random.default_rng(0).normal(size=given).astype(np.float32)
    expected = classifier(torch.from_numpy(photos).reshape(-1, 3, 32, 32)).detach().numpy()
    got = infer(fronts[way], model, **{names[0]: photos}).as_numpy(names[1])
    assert got.shape == returned
    assert got.ravel() == pytest.approx(expected.ravel(), abs=1e-5)

    wanted = [tritonclient.http.InferRequestedOutput(names[1], class_count=1)]
    classes = infer(fronts[way], model, wanted, **{names[0]: photos}).as_numpy(names[1])
    labels = [text.decode().split(":")[2] for text in classes.ravel()]
    assert labels == [LABELS[best] for best in expected.argmax(1)]


@pytest.mark.parametrize("model", ["one_photo", "flat", "batched"])
def test_photos_get_the_label_files_names(fronts, classifier, model):
    prepare = transforms.Compose([transforms.ToTensor(), transforms.Normalize(**IMAGENET)])
    photos = torch.stack([prepare(Image.new("RGB", (32, 32), c)) for c in ("red", "lime", "blue")])
    scores, places = classifier(photos).softmax(1).max(1)
    for front in fronts.values():
        tops = [top for top, *_ in send(front, "v1", model, IMAGES).rows]
        assert [top["label"] for top in tops] == [LABELS[place] for place in places]
        assert [top["score"] for top in tops] == pytest.approx(scores.tolist(), abs=1e-4)


def test_torchscripts_tensors_go_by_argument_or_by_number(fronts):
    large, small = np.float32([[100, 200]]), np.float32([[1, 2]])
    difference, total = Pair()(large, small)
    named = infer(fronts["grpc-v2"], "by_name", small=small, large=large)
    assert named.as_numpy("sum__1").tolist() == total.tolist()
    placed = infer(fronts["grpc-v2"], "by_place", IN__1=small, IN__0=large)
    assert placed.as_numpy("OUT__0").tolist() == difference.tolist()
    assert placed.as_numpy("OUT__1").tolist() == total.tolist()


def test_our_other_formats_are_versions_too(fronts):
    front = fronts["v2"]
    assert ok(front.http.post("/serve/code", content=IMAGES[2]))[0]["label"] == "blue"
    assert ok(front.http.get("/v2/models/code"))["platform"] == "openvino"
    for name in ("archive", "unpacked"):
        assert ok(front.http.post(f"/predictions/{name}/1", content=b"abc")) == 3


def test_what_is_ignored_is_logged_and_what_would_differ_is_refused(fronts, models):
    predictor = fronts["predictor"]
    assert (
        "batched/config.pbtxt: these are ignored: dynamic_batching, instance_group" in predictor.log
    )
    assert ok(predictor.http.get("/v2/models/batched"))["properties"]["max_batch_size"] == "3"
    entries = index(predictor)
    assert "an ensemble is not supported" in entries["pipeline/"]["reason"]
    assert "belongs beside the versions" in entries["misplaced/1"]["reason"]
    assert "Python back end" in entries["python/1"]["reason"]
    assert (
        "misspelt/1/config.yml: a config is called config.yaml" in entries["misspelt/1"]["reason"]
    )
    digest = hashlib.sha256((models / "one_photo/1/model.pt").read_bytes()).hexdigest()
    assert (
        send(predictor, "v1", "one_photo", IMAGES).headers["x-model-digest"] == f"sha256:{digest}"
    )


def test_each_config_wins_over_the_one_before(fronts, models):
    folder, front = models / "layers", fronts["v1"]
    for version in (1, 2, 3):
        add_version(models, version, "layers")
    (folder / "labels.txt").write_text("pbtxt\npbtxt\npbtxt")
    (
        folder / "config.pbtxt"
    ).write_text("""version_policy: {latest: {num_versions: 2}} max_batch_size: 8
        output {name: "output-0" data_type: TYPE_FP32 dims: 3 label_filename: "labels.txt"}""")

    def labels():
        ok(control(front, "load", "layers"))
        replies = (front.http.post(f"/serve/layers/{v}", content=IMAGES[0]) for v in (1, 2, 3))
        return [reply.json()[0]["label"] if reply.is_success else None for reply in replies]

    assert labels() == [None, "pbtxt", "pbtxt"]
    (folder / "config.yaml").write_text("labels: [model, model, model]")
    assert labels() == [None, "model", "model"]
    (folder / "own.txt").write_text("own\nown\nown")
    (folder / "3/config.yaml").write_text("labels: ../own.txt")
    assert labels() == [None, "model", "own"]


def test_each_version_has_its_own_hook(fronts, models):
    for version in (1, 2):
        folder = add_version(models, version, "hooked")
        (folder / "hook.py").write_text(HOOK.format(version=version))
        (folder / "config.yaml").write_text("preprocess: hook.py")
        ok(control(fronts["predictor"], "load", "hooked"))
        for front in fronts.values():
            answer = ok(front.http.post("/serve/hooked", content=IMAGES[0]))
            assert answer == [version, str(version)]


TENSOR = 'input {{name: "x" data_type: TYPE_FP32 dims: [2, 3] {}}}'.format


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('backend: "python"', "back end python"),
        ('platform: "tensorrt_plan"', "back end tensorrt_plan"),
        ('backend: "pytorch" runtime: "model.py"', "Python back end"),
        ("sequence_batching {}", "no state"),
        ("model_transaction_policy {decoupled: True}", "one reply"),
        ("max_batchsize: 4", "unknown setting 'max_batchsize'"),
        ("max_batch_size: 4 max_batch_size: 8", "set twice"),
        ("max_batch_size: many", "whole number"),
        ("max_batch_size {}", "wrong kind"),
        ("version_policy {specific {}}", "version_policy: expected"),
        ('input [{name: "x"', "1:"),
        ('input [{name: "x"}]', "needs a name, a data_type and dims"),
        (TENSOR("optional: true"), "optional is not supported"),
        (TENSOR("reshape {shape: [5]}"), "can't be reshaped"),
        ("name:", "expected a value"),
    ],
)
def test_a_config_is_refused_with_its_cause(text, cause):
    with pytest.raises(StartupError, match=f"^m/config.pbtxt: .*{cause}"):
        read_pbtxt(text, "m/config.pbtxt")


@pytest.mark.parametrize(
    "text",
    [
        "version_policy { specific { versions: [1, 3] } }",
        "# A comment.\r\nversion_policy: <specific: {versions: 1; versions: 3}>,\r\n\r\n",
        "name: 'a' 'b'\tversion_policy:{specific{versions:[1,3]}} input []",
    ],
)
def test_every_spelling_of_protobufs_text_format_reads_alike(text):
    assert read_pbtxt(text, "").policy == VersionPolicy(0, ("1", "3"))
