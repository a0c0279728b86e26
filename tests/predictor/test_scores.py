"""Scores are what the model's own library gives, on either engine and from the cache."""

import warnings

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from pixrelay.errors import ModelError, StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import Reply
from pixrelay.tasks.classification import Classification, top_classes
from pixrelay_predictor.analysis.torch_labels import with_proved_labels
from tests.predictor.small_models import PHOTO, Function, convnet, exported, load, traced
from tests.support.marks import large
from tests.support.requests import ok, v1_base64
from tests.support.services import every_front, running
from tests.support.spatial import answer

pytestmark = pytest.mark.warm_starts
both_engines = pytest.mark.parametrize("engine", ["torch", "openvino"])
LABELS = ["a", "b", "c"]


def ending_in(function):
    module = Function(lambda x: function(module.net(x)))
    module.net = convnet()
    return module.eval()


def head(bias, weight=1e-3):
    """Its logits stay near `bias` for any input, as a network with a layer norm's do."""
    net = convnet()
    net[-1] = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, len(bias)))
    net[-1][1].weight.data *= weight
    net[-1][1].bias.data = torch.tensor(bias)
    return net.eval()


def gated():
    """A sigmoid and a softmax come just before its logits, which are never negative."""
    module = Function(lambda x: (y := module.net(x)).sigmoid() * y.softmax(1) * module.scale)
    module.net, module.scale = convnet(), nn.Parameter(torch.tensor([5.0, 10, 20]))
    return module.eval()


def log_odds_of_the_mean(logits):
    chance = (logits + 3).sigmoid().mean(1, keepdim=True)
    return (chance / (1 - chance)).log()


@both_engines
@pytest.mark.parametrize(
    ("build", "scores"),
    [
        (lambda: ending_in(lambda y: y.softmax(1)), "none"),
        (lambda: ending_in(torch.sigmoid), "none"),
        (lambda: ending_in(lambda y: y[:, :1].sigmoid()), "none"),
        (lambda: ending_in(lambda y: y.log_softmax(1).exp()), "none"),
        (lambda: ending_in(lambda y: (y.softmax(1) + (2 * y).softmax(1)) / 2), "none"),
        (lambda: ending_in(lambda y: torch.cat([1 - y[:, :1].sigmoid(), y.sigmoid()], 1)), "none"),
        (lambda: ending_in(lambda y: y.abs() / y.abs().sum(1, keepdim=True)), "none"),
        (lambda: ending_in(lambda y: y.log_softmax(1)), "softmax"),
        (lambda: ending_in(lambda y: y.softmax(1).log()), "softmax"),
        (lambda: ending_in(lambda y: (y, y.softmax(1))), "softmax"),
        (lambda: ending_in(torch.relu), "softmax"),
        (lambda: head([0.2, 0.3, 0.5], weight=0), "softmax"),
        (lambda: head([0.2, 0.3, 0.5], weight=0.05), "softmax"),
        (lambda: head([0.4]), "sigmoid"),
        (gated, "softmax"),
        (lambda: ending_in(log_odds_of_the_mean), "sigmoid"),
    ],
)
def test_probabilities_are_told_from_logits(tmp_path, engine, build, scores):
    file = exported(tmp_path, build())
    for _ in range(1 + (engine == "openvino")):  # the second time from the cache
        assert load(file, engine=engine, cache_dir=tmp_path).info.scores == scores


@both_engines
def test_torchscript_that_ends_in_a_sigmoid(tmp_path, engine):
    file = traced(tmp_path, nn.Sequential(convnet(), nn.Sigmoid()))
    assert load(file, engine=engine, cache_dir=tmp_path).info.scores == "none"


@pytest.mark.parametrize("shaped", [torch.squeeze, lambda y: y[:, None]])
@pytest.mark.parametrize(
    ("squash", "scores"), [(nn.Softmax(1), "none"), (nn.Sigmoid(), "none"), (nn.ReLU(), "softmax")]
)
def test_a_row_of_another_shape(tmp_path, shaped, squash, scores):
    file = traced(tmp_path, ending_in(lambda y: shaped(squash(y))))
    assert (
        load(file, cache_dir=tmp_path, task="classification", recipe="imagenet").info.scores
        == scores
    )


@pytest.mark.parametrize("shaped", [large(lambda y: y.squeeze(1)), torch.squeeze])
def test_one_logit_without_a_dimension_of_its_own(tmp_path, shaped):
    module = Function(lambda x: shaped(module.net(x)))
    module.net = head([-4.0], weight=0)
    flags = "--model", traced(tmp_path, module.eval()), "--task", "classification"
    flags += "--recipe", "imagenet"
    with running("predictor", *flags, "--model-name", "m", "--engine", "torch") as predictor:
        answers = v1_base64(predictor, "m", [PHOTO.read_bytes()] * 2)
    expected = pytest.approx(torch.tensor(-4.0).sigmoid().item())
    assert [[entry["score"] for entry in each] for each in answers] == [[expected]] * 2


@pytest.mark.filterwarnings("ignore")  # torch has deprecated its quantised tensors
def test_a_quantised_sigmoid(tmp_path):
    def sigmoid(logits):
        return torch.quantize_per_tensor(logits, 0.1, 128, torch.quint8).sigmoid().dequantize()

    assert load(traced(tmp_path, ending_in(sigmoid)), engine="torch").info.scores == "none"


@both_engines
def test_it_is_the_served_output_that_counts(tmp_path, engine):
    file = exported(tmp_path, ending_in(lambda y: {"logits": y, "chances": y.sigmoid()}))
    (config := tmp_path / "c.yaml").write_text("outputs: [{name: chances, shape: [-1, 3]}]")
    assert load(file, engine=engine, cache_dir=tmp_path, config=config).info.scores == "none"


def test_the_flag_wins_over_the_config_which_wins_over_the_model(tmp_path):
    file = exported(tmp_path, ending_in(torch.sigmoid))
    (config := tmp_path / "c.yaml").write_text("scores: Sigmoid\ntask: RAW")
    assert load(file, engine="torch", config=config).info.scores == "sigmoid"
    assert load(file, engine="torch", config=config, scores="softmax").info.scores == "softmax"


def onnx_file(folder, module):
    with warnings.catch_warnings(action="ignore"):
        arguments = module, (torch.rand(2, 3, 32, 32),), folder / "net.onnx"
        torch.onnx.export(*arguments, dynamo=True, verbose=False)
    return folder / "net.onnx"


def classifier(file, labels=LABELS, **settings):
    (listed := file.with_name("labels.txt")).write_text("\n".join(labels))
    engine = "auto" if file.suffix == ".onnx" else "torch"
    settings |= {"labels": listed, "recipe": "imagenet", "cache_dir": file.parent}
    return load(file, engine=engine, **settings)


def scores_in(model):
    return [e["score"] for e in sorted(answer(model, PHOTO.read_bytes()), key=lambda e: e["index"])]


def both_sigmoids(y):
    return torch.stack([y.sigmoid(), (2 * y).sigmoid()], 2)


WEIGHTS = torch.tensor([0.7, 0.3])


@pytest.mark.parametrize(
    ("save", "ending"),
    [
        (exported, lambda y: (both_sigmoids(y) * WEIGHTS).sum(2)),
        (exported, lambda y: (both_sigmoids(y) @ WEIGHTS[:, None])[..., 0]),
        (exported, lambda y: (y.sigmoid() > 0.5).float()),
        (exported, lambda y: y.sigmoid() * y.softmax(1) * torch.tensor([0.5, 1, 0.8])),
        (exported, lambda y: y.clamp(0, 1)),
        (exported, lambda y: (y * 100).to(torch.int8)),
        (onnx_file, lambda y: (both_sigmoids(y) @ WEIGHTS[:, None])[..., 0]),
        (onnx_file, lambda y: y.clamp(0, 1)),
    ],
)
def test_what_may_be_probabilities_gets_no_softmax(tmp_path, save, ending):
    file = save(tmp_path, ending_in(ending))
    with pytest.raises(StartupError, match="give --scores none if they are probabilities"):
        classifier(file)
    assert classifier(file, scores="none").info.scores == "none"


def test_small_logits_in_an_onnx_file(tmp_path):
    assert classifier(onnx_file(tmp_path, head([0.2, 0.3, 0.5], 0.05))).info.scores == "softmax"


def test_yes_or_no_for_each_class(tmp_path):
    module = nn.Sequential(head([2.0, -1, 3]), Function(lambda y: y > 0))
    assert scores_in(classifier(exported(tmp_path, module))) == [1, 0, 1]


def test_one_value_may_be_a_quantity(tmp_path):
    file = exported(tmp_path, head([31.0], weight=0))
    with pytest.raises(StartupError, match=r"--scores sigmoid for a logit, or --scores none"):
        classifier(file, ["age"])
    assert scores_in(classifier(file, ["age"], scores="none")) == [31]
    (score,) = scores_in(classifier(exported(tmp_path, head([1.0], weight=0)), ["cat"]))
    assert score == pytest.approx(torch.tensor(1.0).sigmoid().item())


def test_several_heads_share_no_softmax(tmp_path):
    logits, labels = torch.tensor([[1.0, 2, 3], [9, 5, 4]]), list("abcdef")
    heads = nn.Sequential(head(logits.ravel().tolist(), weight=0), nn.Unflatten(1, (2, 3)))
    with pytest.raises(StartupError, match=r"\[2, 3\] for each image.*share a softmax"):
        classifier(exported(tmp_path, heads), labels)
    model = classifier(exported(tmp_path, heads.append(nn.Softmax(2))), labels)
    top, *_ = answer(model, PHOTO.read_bytes())
    assert (top["label"], top["score"]) == ("d", pytest.approx(logits.softmax(1)[1, 0].item()))


def another_servers_model():
    info = ModelInfo("m", "classification")

    def scores_of(row):
        (classes,) = Classification({}).answers(Reply(info, {"y": np.float32([row])}))
        return [entry["score"] for entry in classes]

    return scores_of


def test_another_servers_rows_are_all_read_alike():
    scores_of = another_servers_model()
    for row in ([3, -1], [0.9, 0.1], [0.8, 0.1]):
        assert scores_of(row) == pytest.approx(torch.tensor(row).float().softmax(0).tolist())
    assert another_servers_model()([0.1, 0.9]) == pytest.approx([0.9, 0.1])


@pytest.mark.parametrize("row", [[0.1, 0.8], [0.9], [31], [[1, 2], [3, 4]]])
def test_another_servers_row_that_fits_two_readings(row):
    with pytest.raises(ModelError, match="--scores"):
        another_servers_model()(row)


@pytest.mark.parametrize(
    ("labels", "kept"), [(("espresso", *"abcde"), True), ((*"abcde", "espresso"), False)]
)
def test_an_architectures_labels_must_name_the_sample_photo(labels, kept):
    facts = Facts(labels=labels, recipe=Recipe(size=32))
    proved = with_proved_labels(facts, head([6.0, 5, 4, 3, 2, 1]))
    assert proved.labels == (labels if kept else None)


def test_logits_whose_sigmoids_round_alike_keep_their_order():
    classes = top_classes(np.float32([50, -800, 90, -np.inf]), None, 5, "sigmoid")
    assert [(entry["index"], entry["score"]) for entry in classes] == [(2, 1), (0, 1), (1, 0)]


def test_a_segmenter_with_labels_answers_with_a_mask(tmp_path):
    file = exported(tmp_path, nn.Conv2d(3, 3, 1))
    (labels := tmp_path / "labels.txt").write_text("\n".join(LABELS))
    assert load(file, engine="torch", labels=labels, recipe="imagenet").info.task == "segmentation"
    with pytest.raises(StartupError, match=r"\[3, 32, 32\] for each image.*--task raw"):
        load(file, engine="torch", labels=labels, recipe="imagenet", task="classification")


def test_labels_must_fit_a_pooled_map(tmp_path):
    file = exported(tmp_path, nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1)))
    (labels := tmp_path / "labels.txt").write_text("\n".join(LABELS))
    with pytest.raises(StartupError, match="3 labels, but the model scores 4"):
        load(file, engine="torch", labels=labels, recipe="imagenet")


HUB_FOLDERS = {
    "multi": ([4.0, 4, -4], "multi_label_classification", "sigmoid"),
    "defect": ([-4.0], None, "sigmoid"),
    "age": ([31.0], "regression", "none"),
    "plain": ([1.0, 2, 3], "single_label_classification", "softmax"),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("scores")
    for name, (logits, problem_type, _) in HUB_FOLDERS.items():
        sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
        config = transformers.ResNetConfig(**sizes, num_labels=len(logits))
        config.problem_type = problem_type
        model = transformers.ResNetForImageClassification(config)
        model.classifier[1].weight.data.zero_()
        model.classifier[1].bias.data = torch.tensor(logits)
        model.save_pretrained(root / name)
        transformers.ViTImageProcessor().save_pretrained(root / name)
    file = exported(root, nn.Sequential(head([0.0, 5, 1]), nn.Softmax(1)))
    (config := root / "c.yaml").write_text(
        f"models: {{model: {{labels: {LABELS}, recipe: imagenet}}}}"
    )
    flags = [f"--model={spec}" for spec in (file, *(root / name for name in HUB_FOLDERS))]
    with (
        running("predictor", *flags, "--config", config, "--engine", "torch") as predictor,
        every_front(predictor) as fronts,
    ):
        yield root, fronts


def scores_by(front, name):
    (classes,) = ok(front.http.post(f"/v1/models/{name}:predict", content=PHOTO.read_bytes()))[
        "predictions"
    ]
    return {entry["label"]: entry["score"] for entry in classes}


@pytest.mark.parametrize("name", HUB_FOLDERS)
def test_a_hub_folder_scores_as_its_pipeline_does(served, name):
    root, fronts = served
    pipeline = transformers.pipeline("image-classification", str(root / name), device="cpu")
    theirs = pipeline(Image.open(PHOTO), function_to_apply=HUB_FOLDERS[name][2])
    for front in fronts.values():
        assert scores_by(front, name) == pytest.approx({e["label"]: e["score"] for e in theirs})


def test_a_softmax_is_not_applied_twice(served):
    expected = dict(zip(LABELS, torch.tensor([0.0, 5, 1]).softmax(0).tolist(), strict=True))
    for front in served[1].values():
        assert scores_by(front, "model") == pytest.approx(expected, abs=1e-3)
    line = "model: scores: none (the model ends in a softmax or a sigmoid; --scores changes it)"
    assert line in served[1]["predictor"].log


def test_a_timm_model_that_transformers_trained_for_several_labels(tmp_path):
    config = transformers.TimmWrapperConfig(
        architecture="test_resnet", num_labels=3, problem_type="multi_label_classification"
    )
    transformers.TimmWrapperForImageClassification(config).save_pretrained(tmp_path)
    assert load(tmp_path, engine="torch").info.scores == "sigmoid"
