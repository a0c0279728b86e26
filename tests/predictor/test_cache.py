import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import pixrelay_predictor
from pixrelay.settings import ModelSettings
from pixrelay_predictor import loading
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.loading.cache import conversion_entry
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.pytorch.jit import restore_jit
from tests.predictor import small_models
from tests.predictor.small_models import load, run, scripted

IMAGE = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def serve(tmp_path, caplog):
    """Serves a model file with these weights, checks its answer, and says if the cache was used."""
    caplog.set_level("INFO")
    saved = {}

    def serve(seed=0, cache=tmp_path / "cache", **settings):
        module = small_models.convnet(seed)
        saved.setdefault(seed, scripted(module).save_to_buffer())
        (tmp_path / "model.pt").write_bytes(saved[seed])
        caplog.clear()
        model = load(tmp_path / "model.pt", cache_dir=cache, **settings)
        assert model.info.platform == "openvino"
        output = run(model, IMAGE.numpy())["output-0"]
        np.testing.assert_allclose(output, module(IMAGE).detach(), atol=1e-5)
        return "using the conversion" in caplog.text

    return serve


def test_an_entry_serves_the_same_weights_and_no_others(serve):
    assert [serve(), serve(), serve(seed=1), serve()] == [False, True, False, True]


def test_weights_that_are_replaced_during_a_start_leave_no_entry(serve, tmp_path, monkeypatch):
    read = restore_jit().load

    def replace_the_file(*args, **keywords):
        scripted(small_models.convnet(1)).save(tmp_path / "model.pt")
        return read(*args, **keywords)

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="Not equal"):
        patch.setattr(torch.jit, "load", replace_the_file)
        serve()
    assert not serve()  # It also checks that the answers are those of the first weights.


def test_an_entry_does_not_serve_a_wider_contract(serve, tmp_path):
    (tmp_path / "config.yaml").write_text("inputs: [{shape: [-1, 3, -1, -1]}]")
    assert [serve(), serve(config=tmp_path / "config.yaml"), serve()] == [False, False, True]


@pytest.mark.parametrize("file", ["model.bin", "model.xml", "pixrelay.json"])
def test_a_damaged_entry_is_replaced(serve, tmp_path, file):
    serve()
    (path,) = (tmp_path / "cache").glob(f"*/{file}")
    content = path.read_bytes()
    path.unlink()  # the first engine has it mapped
    path.write_bytes(bytes(8) + content[8:])
    assert [serve(), serve()] == [False, True]


def test_an_entry_from_another_torch_is_replaced(serve, tmp_path):
    serve()
    (path,) = (tmp_path / "cache").glob("*/pixrelay.json")
    path.write_text(path.read_text().replace('"torch": "', '"torch": "0.'))
    assert [serve(), serve()] == [False, True]


def test_an_entry_does_not_outlive_the_code_that_made_it(serve, tmp_path, monkeypatch):
    serve()
    clone = shutil.copytree(pixrelay_predictor.__path__[0], tmp_path / "clone")
    monkeypatch.setattr(pixrelay_predictor, "__path__", [str(clone)])
    assert serve()
    with (clone / "spec.py").open("a") as source:
        source.write("# changed\n")
    # A process reads its source once, so the changed one gets a path of its own.
    monkeypatch.setattr(pixrelay_predictor, "__path__", [str(clone.rename(tmp_path / "changed"))])
    assert [serve(), serve()] == [False, True]


def test_old_conversions_go_when_the_cache_is_full_unless_they_are_in_use(tmp_path):
    def convert(seed):
        scripted(small_models.convnet(seed)).save(file := tmp_path / f"{seed}.pt")
        settings = ModelSettings(
            model=(str(file),), device="cpu", cache_dir=tmp_path, cache_limit=1
        )
        loading.load(spec := model_specs(settings)[0])
        return spec.held, {*tmp_path.glob("*/model.xml")}

    serving, first = convert(0)
    unloaded, both = convert(1)
    unloaded.close()
    with serving:
        _, last = convert(2)
    assert (len(both), len(last), both & last) == (2, 2, first)


def test_a_versions_code_shares_no_conversion_with_another_versions(tmp_path):
    def entry(version):
        (file := tmp_path / version / "model.py").parent.mkdir(exist_ok=True)
        file.write_text("from utils import build")
        (spec,) = model_specs(ModelSettings(model=(f"{file}:build",), cache_dir=tmp_path))
        return conversion_entry(format_of(spec.location), replace(spec, version=version))

    assert entry("1") == entry("1") != entry("2")


def test_a_cache_that_cannot_be_written_only_warns(serve, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert not serve(cache=tmp_path / "file" / "cache")
    assert "can't keep the conversion" in caplog.text


def test_python_code_is_never_served_from_the_cache(tmp_path):
    (tmp_path / "model.py").write_text(
        "import pathlib\n"
        "from tests.predictor.small_models import Function\n"
        "factor = float(pathlib.Path(__file__).with_name('factor').read_text())\n"
        "def build(): return Function(lambda x: x * factor)\n"
    )
    for factor in (2, 3):
        (tmp_path / "factor").write_text(str(factor))
        model = load(f"{tmp_path}/model.py:build", engine="openvino", cache_dir=tmp_path)
        assert run(model, np.ones((1, 4), np.float32))["output-0"][0, 0] == factor


def test_auto_does_not_inherit_a_conversion_that_it_would_refuse(tmp_path):
    rows = torch.ones(2, 4, dtype=torch.int64)
    program = torch.export.export(small_models.large_integers(), (rows,))
    torch.export.save(program, file := tmp_path / "model.pt2")
    assert load(file, engine="openvino", cache_dir=tmp_path).info.platform == "openvino"
    model = load(file, cache_dir=tmp_path)
    assert run(model, np.full((1, 4), 2**40))["output-0"][0, 0] == 2**40 + 1
