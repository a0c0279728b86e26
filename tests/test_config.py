from pathlib import Path

import numpy as np
import pytest

from pixrelay import TensorSpec
from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.config_file import sections_for
from pixrelay.model.facts import Facts
from pixrelay.model.overrides import read_overrides
from pixrelay.process.ports import free_ports
from pixrelay.resolver import resolve
from pixrelay.settings import DescriptionSettings
from tests.support.services import run

VERSION_1 = Path(__file__).parent / "data/config_v1.yaml"
IDS = TensorSpec("INT64", [-1, -1], name="ids")
MASK = TensorSpec("BOOL", [-1, -1], name="mask")


def describe(name, settings, inputs=()):
    overrides = read_overrides(sections_for(name, settings), settings)
    return resolve(name, Facts(inputs=inputs), overrides)


@pytest.fixture
def described(tmp_path):
    def with_config(text, *inputs, **settings):
        (path := tmp_path / f"{hash(text)}.yaml").write_text(text)  # a file is read once
        return describe("m", DescriptionSettings(config=path, **settings), inputs)

    return with_config


def test_other_inputs_change_a_stated_recipes_size_and_keep_its_levels(described):
    text = "recipe: {mean: 0.5, std: 0.25}\nmodels: {m: {inputs: [{shape: [-1, 299, 299, 3]}]}}"
    assert described(text).recipe == Recipe(size=299, layout="HWC", mean=0.5, std=0.25)


def test_version_1_is_still_read():
    settings = DescriptionSettings(config=VERSION_1)
    photos, table = (describe(name, settings) for name in ("photos", "table"))
    assert (photos.task, photos.labels) == ("classification", ("no", "007", "1.50"))
    assert photos.inputs == (TensorSpec("FP32", [-1, 32, 48, 3], name="input-0"),)
    assert photos.recipe == Recipe(
        size=(32, 48),
        mode="pad",
        resize=48,
        rounding="down",
        interpolation="bicubic",
        channels="BGR",
        layout="HWC",
        scale=1,
        mean=(1, 2, 3),
        std=(0.5, 0.5, 0.5),
        background=(0, 0, 9),
        upright=False,
    )
    assert (table.task, table.recipe) == ("raw", None)
    assert table.inputs == (
        TensorSpec("FP32", [-1, 3], name="numbers"),
        TensorSpec("INT64", [-1], name="ids", enforce_dtype=False),
    )
    assert table.outputs == (TensorSpec("FP16", [-1, 2], name="output-0", enforce_shape=False),)


def test_an_empty_file_leaves_the_defaults(described):
    assert described("# nothing").recipe is None
    info = described("# nothing", recipe="imagenet")
    assert (info.recipe, str(info.inputs[0])) == (Recipe(), "FP32 [-1, 3, 224, 224]")


def test_an_input_shaped_like_images_gets_a_recipe(described):
    recipe = described("inputs: [{shape: [-1, 1, 28, 28]}]\nrecipe: imagenet").recipe
    assert (recipe.channels, recipe.size) == ("L", (28, 28))


def test_a_named_input_changes_in_place(described):
    info = described("inputs: [{name: mask, enforce_dtype: false}]", IDS, MASK)
    assert info.inputs == (IDS, TensorSpec("BOOL", [-1, -1], name="mask", enforce_dtype=False))
    assert described("inputs: [{name: mask}, {name: ids}]", IDS, MASK).inputs == (IDS, MASK)


def test_another_name_renames_by_position(described):
    info = described("inputs: [{name: tokens}]", IDS, MASK)
    assert info.inputs == (TensorSpec("INT64", [-1, -1], name="tokens"), MASK)


def test_a_written_sample_keeps_the_models_dtype(described):
    assert str(described("inputs: [{sample: [[1, 2, 3]]}]", IDS).inputs[0]) == "INT64 [-1, 3]"


def test_files_are_found_beside_the_config(described, tmp_path):
    np.save(tmp_path / "batch.npy", np.zeros((5, 2), np.int16))
    (tmp_path / "names.txt").write_text("a\nb")
    info = described("labels: names.txt\ninputs: [{sample: batch.npy}]")
    assert (info.labels, str(info.inputs[0])) == (("a", "b"), "INT16 [-1, 2]")


@pytest.mark.parametrize("labels", ["{1: b, 0: a}", "{b: 1, a: 0}"])
def test_labels_as_a_map(described, labels):
    assert described(f"labels: {labels}", recipe="imagenet").labels == ("a", "b")


def test_flags_win_over_a_section_and_a_section_over_the_top(described, tmp_path):
    text = "recipe: imagenet\nlabels: [top]\nmodels: {m: {labels: [own]}, other: {task: raw}}"
    assert described(text).labels == ("own",)
    (flag := tmp_path / "names.txt").write_text("flag")
    info = described(text, labels=flag, task="raw")
    assert (info.labels, info.task) == (("flag",), "raw")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2\nnew: 1", "version 2 is unknown; this release reads 1"),
        ("lables: [a]", "lables: unknown key"),
        ("recipe: {sise: 3}", "sise: unknown key"),
        ("recipe: clip", "recipe: expected imagenet, or fields"),
        ("task: raw\ntask: raw", "'task' is set twice"),
        ("- a", "top level: expected keys and values"),
        ("a: [1", "line 1"),
        ("labels: absent.txt", "absent.txt: No such file"),
        ("labels: [a, null]", "label 1: expected a name"),
        ("inputs: [{dtype: FP32}]", "inputs.0: give a shape or a sample"),
        ("inputs: [{shape: [1.5]}]", "inputs.0.shape.0"),
        ("inputs: [{shape: [1], dtype: float}]", "write float32 or float64"),
        ("inputs: [{sample: [[1], [1, 2]]}]", "inputs.0: "),
        ("inputs: [{name: a, shape: [1]}, {name: a, shape: [1]}]", "two inputs are called a"),
        ("inputs: [{shape: [-1, 4]}]\nrecipe: {size: 8}", "the recipe makes"),
        ("labels: !!python/object/apply:os.getpid []", "could not determine a constructor"),
    ],
)
def test_a_mistake_is_explained_in_one_line(described, text, message):
    with pytest.raises(StartupError, match=rf"^.*{message}.*\Z"):
        described(text)


def test_a_section_for_no_model_stops_the_predictor(tiny_folder, tmp_path):
    (config := tmp_path / "config.yaml").write_text("models: {tinny: {task: raw}}")
    http, grpc = free_ports(2)
    ports = "--http-port", http, "--grpc-port", grpc
    done = run("predictor", "--model", tiny_folder, "--config", config, *ports)
    assert done.returncode == 1
    assert done.stderr.endswith("models.tinny: no such model; there is tiny\n")
