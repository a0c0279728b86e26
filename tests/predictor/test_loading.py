import re

import numpy as np
import pytest
import torch

from pixrelay.errors import StartupError
from pixrelay.tensors import DTYPES, bytes_tensor
from tests.predictor import small_models
from tests.predictor.small_models import contract, here, load, run

ROWS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
both_engines = pytest.mark.parametrize("engine", ["torch", "openvino"])


def config(folder, text):
    (folder / "config.yaml").write_text(text)
    return folder / "config.yaml"


@both_engines
def test_a_silent_model_may_be_given_imagenets_recipe(engine):
    model = load(here("convnet"), engine=engine, max_batch_size=5, recipe="imagenet")
    info = model.info
    assert contract(info.inputs) == {"input-0": "FP32 [-1, 3, 224, 224]"}
    assert contract(info.outputs) == {"output-0": "FP32 [-1, 3]"}
    assert (info.platform, info.task, info.max_batch_size) == (engine, "raw", 5)
    assert info.recipe.shape == (3, 224, 224)
    images = torch.randn(4, 3, 224, 224) * torch.arange(1, 5).view(4, 1, 1, 1)
    expected = small_models.convnet()(images).detach()
    np.testing.assert_allclose(run(model, images.numpy())["output-0"], expected, atol=1e-5)


def test_a_module_states_its_recipe_and_labels():
    info = load(here("colour")).info
    assert contract(info.inputs) == {"input-0": "FP32 [-1, 3, 8, 8]"}
    assert (info.labels, info.task) == (("red", "green", "blue"), "classification")


@both_engines
def test_several_inputs_and_outputs_keep_their_names(engine):
    model = load(here("two_by_two"), engine=engine)
    assert contract(model.info.outputs) == {"gap": "FP32 [-1, 4]", "best": "INT64 [-1]"}
    assert model.info.recipe is None
    outputs = run(model, ROWS, ROWS * 3)
    np.testing.assert_allclose(outputs["gap"], ROWS * -2, atol=1e-6)
    np.testing.assert_array_equal(outputs["best"], np.abs(ROWS).argmax(1))


@both_engines
def test_a_contract_renames_or_selects_outputs(engine, tmp_path):
    text = "outputs: [{name: next, shape: [-1, 4]}, {name: sum, shape: [-1]}]"
    renamed = run(load(here("pair"), engine=engine, config=config(tmp_path, text)), ROWS)
    np.testing.assert_allclose(renamed["next"], ROWS + 1)
    np.testing.assert_allclose(renamed["sum"], ROWS.sum(1), atol=1e-6)
    (tmp_path / "other").mkdir()
    chosen = config(tmp_path / "other", "outputs: [{name: best, dtype: INT64, shape: [-1]}]")
    assert list(run(load(here("two_by_two"), engine=engine, config=chosen), ROWS, ROWS)) == ["best"]


@both_engines
def test_an_output_size_that_follows_a_free_input_size_is_free(engine):
    model = load(here("any_length"), engine=engine)
    assert contract(model.info.outputs) == {"output-0": "FP32 [-1, -1]", "output-1": "FP32 [-1, 1]"}
    assert model.info.max_batch_size == 8
    np.testing.assert_array_equal(run(model, ROWS)["output-0"], ROWS[:, ::2])


@pytest.mark.parametrize("name", ["centred", "scaled_by_batch", "running_total", "total"])
def test_rows_that_affect_each_other_are_never_batched(name):
    model = load(here(name))
    assert model.info.max_batch_size == 0
    expected = getattr(small_models, name)()(torch.from_numpy(ROWS))
    np.testing.assert_allclose(run(model, ROWS)["output-0"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("branches_on_values", "reads tensor values"),
        ("branches_unless_compiling", "reads tensor values"),
        ("branches_inside_try", "reads tensor values"),
        ("branches_on_rows", "disagrees with torch"),
        ("unconvertible", "does not convert: .*bessel"),
        ("large_integers", "INT64"),
        ("sleeps", "calls sleep"),
        ("obeys_a_file", "calls stat"),
    ],
)
def test_auto_says_why_it_stays_on_torch(name, reason, caplog):
    assert load(here(name)).info.platform == "torch"
    assert re.search(reason, caplog.text)


@pytest.mark.parametrize("name", ["mean_of_first_64", "padded_to_64", "scaled_by_root_of_length"])
def test_a_free_length_stays_free_far_from_the_samples(name):
    model, rows = load(here(name), engine="openvino"), torch.arange(200.0).view(2, 100)
    expected = getattr(small_models, name)()(rows)
    np.testing.assert_allclose(run(model, rows.numpy())["output-0"], expected, rtol=1e-6)


def test_writing_to_a_view_survives_the_conversion():
    model = load(here("writes_to_a_view"), engine="openvino")
    expected = small_models.writes_to_a_view()(torch.from_numpy(ROWS))
    np.testing.assert_allclose(run(model, ROWS)["output-0"], expected, atol=1e-6)


def test_openvino_by_name_never_falls_back():
    with pytest.raises(StartupError, match=r"disagrees with torch.*--engine torch"):
        load(here("branches_on_rows"), engine="openvino")


@pytest.mark.parametrize("datatype", DTYPES)
def test_every_datatype_passes_unchanged(datatype, tmp_path):
    stated = config(tmp_path, f"inputs: [{{dtype: {datatype}, shape: [-1, 2]}}]")
    model = load(here("identity"), config=stated)
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        array = bytes_tensor([b"a\0", b""]).reshape(1, 2)
    elif dtype.kind in "iu":
        array = np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max]], dtype)
    else:
        array = np.array([[0, 1 / 3]]).astype(dtype)
    assert contract(model.info.outputs) == {"output-0": f"{datatype} [-1, 2]"}
    output = run(model, array)["output-0"]
    assert (output.dtype, output.tolist()) == (dtype, array.tolist())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("takes_no_images", r"fails on input-0 FP32 \[1, 3, 224, 224\].*mat1.*--config"),
        ("breaks_its_contract", r"expected FP32 \[-1, 7\], got FP32 \[1, 4\]"),
        ("not_a_module", "returned int, not a torch.nn.Module"),
        ("absent", "defines no function or class 'absent'"),
        ("imports_what_is_missing", r"small_models.py, line \d+: .*'no_such_package'"),
    ],
)
def test_a_model_that_cannot_load_says_why_in_one_line(name, message):
    with pytest.raises(StartupError, match=message) as failure:
        load(here(name))
    assert "\n" not in str(failure.value)


def test_the_users_labels_must_fit(tmp_path):
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    with pytest.raises(StartupError, match="2 labels, but the model scores 3 classes"):
        load(here("tabular"), labels=tmp_path / "labels.txt")
