"""Scores are what the model's own library gives, on either engine and from the cache."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from pixrelay.errors import StartupError
from pixrelay.tasks.classification import top_classes
from tests.predictor.small_models import PHOTO, Function, convnet, exported, load, traced
from tests.support.requests import ok, v1_base64
from tests.support.services import every_front, running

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
    """A sigmoid and a softmax come just before its logits, which lie between 0 and 1."""
    module = Function(lambda x: (y := module.net(x)).sigmoid() * y.softmax(1) * module.scale)
    module.net, module.scale = convnet(), nn.Parameter(torch.tensor([0.5, 1, 2]))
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
    assert load(file, cache_dir=tmp_path, task="classification").info.scores == scores


@pytest.mark.parametrize("shaped", [lambda y: y.squeeze(1), torch.squeeze])
def test_one_logit_without_a_dimension_of_its_own(tmp_path, shaped):
    module = Function(lambda x: shaped(module.net(x)))
    module.net = head([-4.0], weight=0)
    flags = "--model", traced(tmp_path, module.eval()), "--task", "classification"
    with running("predictor", *flags, "--model-name", "m", "--engine", "torch") as predictor:
        answers = v1_base64(predictor, "m", [PHOTO.read_bytes()] * 2)
    expected = pytest.approx(torch.tensor(-4.0).sigmoid().item())
    assert [[entry["score"] for entry in answer] for answer in answers] == [[expected]] * 2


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


@pytest.mark.parametrize(
    ("row", "expected"),
    [([0.1, 0.9], [0.9, 0.1]), ([0.1, 0.8], [0.668, 0.332]), ([-4], [0.018])],
)
def test_another_servers_rows_are_judged_one_by_one(row, expected):
    classes = top_classes(np.float32(row), None, 5, None)
    assert [entry["score"] for entry in classes] == pytest.approx(expected, abs=1e-3)


def test_logits_whose_sigmoids_round_alike_keep_their_order():
    classes = top_classes(np.float32([50, -800, 90, -np.inf]), None, 5, "sigmoid")
    assert [(entry["index"], entry["score"]) for entry in classes] == [(2, 1), (0, 1), (1, 0)]


def test_a_segmenter_with_labels_answers_with_a_mask(tmp_path):
    file = exported(tmp_path, nn.Conv2d(3, 3, 1))
    (labels := tmp_path / "labels.txt").write_text("\n".join(LABELS))
    assert load(file, engine="torch", labels=labels).info.task == "segmentation"
    with pytest.raises(StartupError, match=r"\[3, 32, 32\] for each image.*--task raw"):
        load(file, engine="torch", labels=labels, task="classification")


def test_labels_must_fit_a_pooled_map(tmp_path):
    file = exported(tmp_path, nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1)))
    (labels := tmp_path / "labels.txt").write_text("\n".join(LABELS))
    with pytest.raises(StartupError, match="3 labels, but the model scores 4"):
        load(file, engine="torch", labels=labels)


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
    (config := root / "c.yaml").write_text(f"models: {{model: {{labels: {LABELS}}}}}")
    flags = [f"--model={spec}" for spec in (file, *(root / name for name in HUB_FOLDERS))]
    with (
        running("predictor", *flags, "--config", config, "--engine", "torch") as predictor,
        every_front(predictor) as fronts,
    ):
        yield root, fronts


def scores_by(front, name):
    (answer,) = ok(front.http.post(f"/v1/models/{name}:predict", content=PHOTO.read_bytes()))[
        "predictions"
    ]
    return {entry["label"]: entry["score"] for entry in answer}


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
