import os

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch.export import Dim

from pixrelay.errors import StartupError
from tests.predictor import small_models
from tests.predictor.small_models import contract, here, load, run, scripted

IMAGES = torch.randn(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
ROWS = IMAGES[:, 0, 0, :4].contiguous()
both_engines = pytest.mark.parametrize("engine", ["torch", "openvino"])


def agrees(model, module, inputs, atol=1e-5):
    expected = module(inputs).detach()
    np.testing.assert_allclose(run(model, inputs.numpy())["output-0"], expected, atol=atol)


def export(folder, module, *args, **options):
    torch.export.save(torch.export.export(module, args, **options), folder / "model.pt2")
    return folder / "model.pt2"


@both_engines
@pytest.mark.parametrize(("rows", "batch"), [(1, None), (2, None), (2, Dim("rows"))])
def test_a_program_states_its_input_and_takes_any_batch(tmp_path, engine, rows, batch):
    module = small_models.convnet()
    file = export(tmp_path, module, IMAGES[:rows], dynamic_shapes=[{0: batch}])
    model = load(file, engine=engine, cache_dir=tmp_path, recipe="imagenet")
    assert contract(model.info.inputs) == {"input-0": "FP32 [-1, 3, 32, 32]"}
    assert (model.info.recipe.size, model.info.max_batch_size) == ((32, 32), 8)
    agrees(model, module, IMAGES)


def test_a_program_whose_rows_mix_keeps_its_fixed_shape(tmp_path):
    module = small_models.centred()
    model = load(export(tmp_path, module, ROWS), cache_dir=tmp_path)
    assert contract(model.info.inputs) == {"input-0": "FP32 [5, 4]"}
    assert model.info.max_batch_size == 0
    agrees(model, module, ROWS)


def test_a_program_with_keyword_inputs_and_a_bounded_batch(tmp_path):
    class Lookup(torch.nn.Module):
        def forward(self, table, *, index):
            return {"picked": table.gather(1, index)}

    rows = {0: Dim("rows", max=5)}
    index = torch.tensor([[3], [0], [1], [2], [3]])
    file = export(tmp_path, Lookup(), ROWS, kwargs={"index": index}, dynamic_shapes=[rows, rows])
    model = load(file, cache_dir=tmp_path)
    assert contract(model.info.inputs) == {"table": "FP32 [-1, 4]", "index": "INT64 [-1, 1]"}
    assert model.info.max_batch_size == 5
    picked = run(model, ROWS.numpy(), index.numpy())["picked"]
    np.testing.assert_array_equal(picked, ROWS.gather(1, index))


@both_engines
def test_torchscript(tmp_path, engine):
    module = small_models.convnet()
    scripted(module).save(tmp_path / "model.pt")
    model = load(tmp_path, engine=engine, cache_dir=tmp_path / ".cache")
    agrees(model, module, torch.randn(2, 3, 224, 224))


@pytest.mark.parametrize("classes", [1000, 7])
def test_torchvision_with_local_weights(tmp_path, classes):
    module = torchvision.models.squeezenet1_1(num_classes=classes).eval()
    state = {f"module.{key}": value for key, value in module.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "last.pth")
    model = load("torchvision:squeezenet1_1", weights=tmp_path / "last.pth", engine="torch")
    info = model.info
    assert (info.name, info.recipe.resize, info.recipe.size) == ("squeezenet1_1", 256, (224, 224))
    assert contract(info.outputs) == {"output-0": f"FP32 [-1, {classes}]"}
    if classes == 1000:
        assert (info.labels, info.task) == (None, "classification")  # it knows no photo
    else:
        assert (info.labels, info.task) == (None, "raw")
    agrees(model, module, torch.randn(1, 3, 224, 224), atol=1e-4)


def test_a_misspelt_torchvision_name_gets_suggestions():
    with pytest.raises(StartupError, match="try alexnet"):
        load("torchvision:alexnett", engine="torch")


def test_a_fine_tuned_timm_folder_brings_its_labels(tmp_path):
    module = timm.create_model("test_resnet", num_classes=2).eval()
    about = {"label_names": ["cat", "dog"]}
    timm.models._hub.save_for_hf(module, tmp_path, about, safe_serialization=True)
    model = load(tmp_path, engine="torch")
    assert (model.info.name, model.info.labels) == ("test_resnet", ("cat", "dog"))
    agrees(model, module, torch.randn(1, *model.info.recipe.shape))


def test_weights_replace_a_modules_own(tmp_path):
    trained = small_models.tabular(seed=1)
    save_file(trained.state_dict(), tmp_path / "trained.safetensors")
    agrees(load(here("tabular"), weights=tmp_path / "trained.safetensors"), trained, ROWS)
    with pytest.raises(StartupError, match="does not fit the model: Missing key"):
        load(here("convnet"), weights=tmp_path / "trained.safetensors")


def test_weights_never_run_pickled_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesAFolder()}, tmp_path / "weights.pth")
    with pytest.raises(StartupError, match="not plain weights"):
        load(here("tabular"), weights=tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()
