"""A model that neither states nor shows its preprocessing takes no photos without --recipe."""

import json
import re
import warnings
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest
import timm
import torch

from pixrelay import BadInputError, Client, TensorSpec
from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.config_file import sections_for
from pixrelay.model.facts import Facts, Observed
from pixrelay.model.info import ModelInfo
from pixrelay.model.overrides import read_overrides
from pixrelay.resolver import resolve
from pixrelay.settings import DescriptionSettings
from pixrelay_predictor.pytorch.jit import restore_jit
from tests.predictor import small_models
from tests.support.calls import PROTOCOLS, send
from tests.support.colours import write_colours
from tests.support.requests import b64, ok, png, v1_raw, v1_tensor
from tests.support.services import HOPS, run, running, transformer_for

pytestmark = pytest.mark.warm_starts
COLOUR = np.array([200, 100, 50])
PHOTO = png(tuple(COLOUR.tolist()))
IMAGENET = (COLOUR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
HALVES = "{mode: squash, mean: 0.5, std: 0.5}"

BARE = Facts(observed=Observed((TensorSpec("FP32", [-1, 2], name="logits"),), batches=True))
LABELLED = replace(BARE, labels=("a", "b"))
OWN = Recipe(size=64, mean=0.5, std=0.5)
STATES = replace(LABELLED, recipe=OWN)
PLAIN = Recipe(mean=0, std=1)
NORMALISES = replace(LABELLED, recipe=PLAIN, shown_recipe=PLAIN)
SQUASH = Recipe(mode="squash", size=32)
RESIZES = replace(LABELLED, recipe=SQUASH, shown_recipe=SQUASH, has_unknown_levels=True)
UNREAD = replace(LABELLED, recipe_problem="its metadata is not read")


@pytest.fixture
def resolved(tmp_path):
    def resolved(facts, config="", recipe=None, *, is_only_model=True):
        (file := tmp_path / "config.yaml").write_text(config)
        (tmp_path / "hook.py").touch()
        settings = DescriptionSettings(config=file, recipe=recipe)
        sections = sections_for("m", settings)
        return resolve("m", facts, read_overrides(sections, settings, is_only_model=is_only_model))

    return resolved


@pytest.mark.parametrize(
    ("facts", "config", "flag", "alone", "among_others"),
    [
        (BARE, "", None, None, None),
        (LABELLED, "inputs: [{shape: [-1, 3, 8, 8]}]", None, None, None),
        (LABELLED, "preprocess: hook.py", None, None, None),
        (LABELLED.observing(recognises_sample=True), "", None, Recipe(), Recipe()),
        # imagenet is fitted to the input, and leaves out what the model does itself.
        (LABELLED, "", "ImageNet", Recipe(), Recipe()),
        (LABELLED, "recipe: IMAGENET", None, Recipe(), Recipe()),
        (BARE, "inputs: [{shape: [-1, 1, 9, 9]}]", "imagenet", *[Recipe(size=9, channels="L")] * 2),
        (BARE, "inputs: [{shape: [-1, 4]}]", "imagenet", None, None),
        (NORMALISES, "", "imagenet", PLAIN, PLAIN),
        (RESIZES, "", "imagenet", SQUASH, SQUASH),
        # It replaces another recipe only where it is said of one model.
        (STATES, "", "imagenet", Recipe(), OWN),
        (STATES, "recipe: imagenet", None, Recipe(), OWN),
        (STATES, "models: {m: {recipe: imagenet}}", None, Recipe(), Recipe()),
        (STATES, "recipe: {std: 2}\nmodels: {m: {recipe: imagenet}}", None, Recipe(), Recipe()),
        (LABELLED, "models: {m: {recipe: {size: 8}}}", "imagenet", Recipe(), Recipe(size=8)),
        (replace(NORMALISES, recipe=OWN), "", "imagenet", PLAIN, OWN),
        (UNREAD, "inputs: [{shape: [-1, 3, 8, 8]}]", "imagenet", Recipe(size=8), None),
        # Fields change those fields alone, and the flag's win.
        (STATES, "", "{size: 8}", *[Recipe(size=8, mean=0.5, std=0.5)] * 2),
        (LABELLED, "recipe: {size: 4, std: 2}", '{"size":8}', *[Recipe(size=8, std=2)] * 2),
        (LABELLED, "recipe: imagenet", "mode: Squash", *[Recipe(mode="squash")] * 2),
    ],
)
def test_which_recipe_wins(resolved, facts, config, flag, alone, among_others):
    assert resolved(facts, config, flag).recipe == alone
    assert resolved(facts, config, flag, is_only_model=False).recipe == among_others


@pytest.mark.parametrize(
    ("facts", "config", "offers_imagenet"),
    [
        (LABELLED, "", True),
        (RESIZES, "", True),
        (BARE, "labels: [a, b]", True),
        (BARE, "task: embedding", True),
        (UNREAD, "", False),
    ],
)
def test_a_model_for_photos_does_not_start_without_one(resolved, facts, config, offers_imagenet):
    with pytest.raises(StartupError, match=re.escape("--recipe '{size: 112")) as refusal:
        resolved(facts, config)
    assert ("--recipe imagenet" in str(refusal.value)) == offers_imagenet


def test_a_missing_box_layout_is_named_first_since_it_may_bring_the_recipe(resolved):
    with pytest.raises(StartupError, match="box_layout") as refusal:
        resolved(BARE, "task: detection")
    assert "--recipe imagenet" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("clip", "expected imagenet, or fields"),
        ("224", "expected imagenet, or fields"),
        ("null", "expected imagenet, or fields"),
        ("[size, 8]", "expected imagenet, or fields"),
        ("recipe.yaml", "no file; give that to --config"),
        ("{size: 8", "not valid YAML"),
        ("{size:8}", "a space after its colon"),
        ("{sise: 8}", "sise: unknown key; a recipe has size, mode"),
        ("{size: 8, size: 9}", "set twice"),
        ("{std: 0}", "std.0: Input should be greater than 0"),
    ],
)
def test_a_bad_flag_is_explained_in_one_line(resolved, flag, cause):
    with pytest.raises(StartupError, match=rf"^--recipe: .*{cause}.*\Z"):
        resolved(LABELLED, recipe=flag)


def write_face_model(file, first="i = Identity(x)"):
    """As ArcFace's file, it is fed 112 x 112. Its vector is the mean of what its layer gets."""
    text = f"""<ir_version: 9, opset_import: ["" : 18]> g (float[n,3,112,112] x) => (float[n,3] y)
        <float[3,3,1,1] w = {{1, 0, 0, 0, 1, 0, 0, 0, 1}}, float half = {{0.5}}>
        {{ {first} c = Conv(i, w) p = GlobalAveragePool(c) y = Flatten(p) }}"""
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(text), file)
    return file


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes")
    write_face_model(root / "models/bare/1/model.onnx")
    write_face_model(root / "models/shows/1/model.onnx", "s = Sub(x, half) i = Div(s, half)")
    write_colours(root / "models/states/1")
    (root / "photo.png").write_bytes(PHOTO)
    (root / "labels.txt").write_text("red\ngreen\nblue")
    return root


@pytest.fixture(scope="module")
def face(files):
    return files / "models/bare/1/model.onnx"


@pytest.fixture(scope="module")
def predictor(files):
    with running("predictor", "--model-repository", files / "models") as service:
        yield service


def printed_row(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1].partition(".png: ")[2])


def test_an_embedder_whose_levels_are_outside_its_graph_is_refused_until_told(face, files):
    flags = "--model", face, "--task", "embedding", files / "photo.png"
    refused = run("check", *flags)
    assert refused.returncode == 1
    assert "--recipe imagenet" in refused.stderr
    told = run("check", *flags, env={"PIXRELAY_RECIPE": HALVES})
    expected = (COLOUR - 127.5) / 127.5
    assert printed_row(told) == pytest.approx(expected / np.linalg.norm(expected), abs=1e-4)
    assert re.search(r"recipe: size \[112, 112\], mode squash, .*\(--recipe\)", told.stdout)


def test_an_optimized_folder_keeps_the_flags_recipe(face, files, tmp_path):
    done = run("optimize", "--model", face, "--recipe", "imagenet", "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    row = printed_row(run("check", "--model", tmp_path, files / "photo.png"))
    assert row == pytest.approx(IMAGENET, abs=1e-3)


@pytest.fixture(params=[None, *HOPS])
def front(request, predictor):
    hop = request.param
    with transformer_for(predictor, hop) if hop else nullcontext(predictor) as service:
        yield service


def test_a_photo_gets_400_on_every_route_and_tensors_pass(front, predictor):
    paths = "/v1/models/bare:predict", "/v2/models/bare/infer", "/serve/bare", "/predictions/bare"
    replies = [
        *(front.http.post(path, content=PHOTO) for path in paths),
        *(front.http.post(path, files={"data": PHOTO}) for path in paths),
        front.http.post("/serve/bare", json={"image": b64(PHOTO)}),
        front.http.post(paths[1], content=PHOTO, headers={"inference-header-content-length": "0"}),
    ]
    refusals = [(reply.status_code, reply.json()["error"]) for reply in replies]
    sent = (send(front, protocol, "bare", [PHOTO] * 2) for protocol in PROTOCOLS)
    for status, error in [*refusals, *((reply.status, reply.error) for reply in sent)]:
        assert (status, "--recipe imagenet" in error) == (400, True), error
    for protocol in HOPS:
        url = front.grpc_host if protocol == "grpc-v2" else front.url
        with (
            Client(url, "bare", protocol=protocol) as client,
            pytest.raises(BadInputError, match="--recipe imagenet"),
        ):
            client.predict(PHOTO)
    assert v1_tensor(front, "bare", np.full((1, 3, 112, 112), 2.0)).tolist() == [[2, 2, 2]]
    assert re.search(r"bare: recipe: none \(photos are refused.*--recipe changes it", predictor.log)


def recipes_of(front, names):
    described = (ok(front.http.get(f"/v2/models/{name}")) for name in names)
    return [json.loads(metadata["properties"]["recipe"]) for metadata in described]


def assert_it_only_fills_in(front, predictor):
    assert v1_raw(front, "bare", PHOTO)[0] == pytest.approx(IMAGENET, abs=1e-3)
    assert v1_raw(front, "shows", PHOTO)[0] == pytest.approx((COLOUR - 127.5) / 127.5, abs=1e-3)
    assert recipes_of(front, ["states"]) == recipes_of(predictor, ["states"])


def test_imagenet_only_fills_in_for_a_repository(files, predictor):
    with running("serve", "--model-repository", files / "models", "--recipe", "imagenet") as front:
        assert_it_only_fills_in(front, predictor)


def test_imagenet_only_fills_in_on_a_transformer_for_all_models(predictor):
    with transformer_for(predictor, "grpc-v2", "--recipe", "imagenet") as front:
        assert_it_only_fills_in(front, predictor)


@pytest.mark.parametrize(
    ("model", "mean"), [("states", [0.485, 0.456, 0.406]), ("shows", [0, 0, 0])]
)
def test_imagenet_on_a_transformer_for_one_model_replaces_what_is_stated(predictor, model, mean):
    with transformer_for(predictor, "v2", "--recipe", "imagenet", "--model-name", model) as front:
        assert recipes_of(front, [model])[0]["mean"] == mean


def test_a_transformer_may_not_rename_the_classes_that_are_built_into_a_model(tmp_path):
    manifest = write_colours(tmp_path / "colours") / "pixrelay.json"
    as_zero_shot = {"origins": {"texts": "a photo of {}"}}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | as_zero_shot))
    (labels := tmp_path / "labels.txt").write_text("cat\ndog\nbird")
    with (
        running("predictor", "--model", manifest.parent) as back,
        transformer_for(back, "v2", "--labels", labels) as front,
    ):
        assert front.http.post("/serve/colours", content=PHOTO).status_code == 503
        assert "its labels are encoded in it" in front.log


def test_a_bad_flag_stops_every_service_at_the_start(files):
    bad = "--recipe", "{sise: 8}", "--http-port", 0, "--grpc-port", 0
    lazy = "--model-repository", files / "models", "--model-control", "explicit"
    for command in (("predictor", *lazy), ("transformer", "--predictor-host", "127.0.0.1:1")):
        done = run(*command, *bad)
        assert (done.returncode, "--recipe: sise: unknown key" in done.stderr) == (1, True)


HOOK = """
import numpy as np

class Preprocess:
    def preprocess(self, body, state, collect):
        if isinstance(body, bytes):
            return body
        return np.float32(body["colour"]).reshape(3, 1, 1) * np.ones((112, 112), np.float32)
"""


@pytest.mark.parametrize("command", ["serve", "predictor"])
def test_a_model_with_a_hook_starts_and_only_a_photo_passed_on_is_refused(face, files, command):
    (hook := files / "hook.py").write_text(HOOK)
    flags = "--model", f"m={face}", "--labels", files / "labels.txt", "--preprocess", hook
    with running(command, *flags) as front:
        assert ok(front.http.post("/serve/m", json={"colour": [0, 1, 0]}))[0]["label"] == "green"
        refusal = front.http.post("/v1/models/m:predict", content=PHOTO)
    assert (refusal.status_code, "--recipe" in refusal.json()["error"]) == (400, True)


def test_only_a_model_that_recognises_the_sample_photo_keeps_imagenets(tmp_path):
    torch.manual_seed(0)
    real = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    seeded = timm.create_model("resnet18").eval()
    with warnings.catch_warnings(action="ignore"):
        for name, module in (("real", real), ("seeded", seeded)):
            restore_jit().trace(module, torch.zeros(1, 3, 224, 224)).save(tmp_path / f"{name}.pt")
    (labels := tmp_path / "labels.txt").write_text("\n".join(f"class-{n}" for n in range(1000)))
    model = small_models.load(tmp_path / "real.pt", labels=labels, engine="torch")
    assert (model.info.recipe, model.info.task) == (Recipe(), "classification")
    (scores,) = small_models.run(model, small_models.our_tensor(model.info.recipe)).values()
    assert scores.argmax() == 967  # espresso
    with pytest.raises(StartupError, match="--recipe imagenet"):
        small_models.load(tmp_path / "seeded.pt", labels=labels, engine="torch")


def test_a_transformer_learns_that_the_scores_are_undecided(resolved):
    doubtful = BARE.observing(scores={"logits": (None, "two readings fit")})
    for facts, scores in ((BARE, "softmax"), (doubtful, None)):
        assert ModelInfo.from_metadata(resolved(facts).to_metadata()).scores == scores
