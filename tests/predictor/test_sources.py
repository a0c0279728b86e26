import json

import pytest

from pixrelay.errors import StartupError
from pixrelay.settings import ModelSettings
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.loading.specs import model_specs


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("STORAGE_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    files = {
        "net.py": "",
        "digits.mar": "",
        "state.pth": "",
        "unpacked/MAR-INF/MANIFEST.json": json.dumps({"model": {"modelName": "mnist"}}),
        "my model/config.json": json.dumps({"model_type": "vit"}),
        "fast/pixrelay.json": json.dumps({"name": "resnet18"}),
        "mount/digits.mar": "",
        "mount/README.md": "",
        "a=b/digits.mar": "",
        "kserve/model-store/digits.mar": "",
        "kserve/model-store/pets-v1.mar": "",
        "kserve/model-store/pets-v2.mar": "",
        "kserve/config/config.properties": "install_py_dep_per_model=true",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def sources(*specs, **settings):
    return model_specs(ModelSettings(model=specs, **settings))


@pytest.mark.parametrize(
    ("spec", "name", "kind"),
    [
        ("timm/resnet50.a1_in1k@v1.0", "resnet50", "Hub"),
        ("microsoft/resnet-50", "resnet-50", "Hub"),
        ("owner/vision-v1.5", "vision-v1.5", "Hub"),
        ("torchvision:alexnet", "alexnet", "Torchvision"),
        ("net.py:build", "net", "PythonFile"),
        ("other=net.py:build", "other", "PythonFile"),
        ("digits.mar", "digits", "TorchServe"),
        ("a=b/digits.mar", "digits", "TorchServe"),
        ("unpacked", "mnist", "TorchServe"),
        ("my model", "my-model", "Hub"),
        ("fast/", "resnet18", "Optimized"),
    ],
)
def test_a_spec_gives_a_name_and_a_kind(spec, name, kind):
    (source,) = sources(spec)
    assert (source.name, type(format_of(source.location)).__name__) == (name, kind)


def test_the_flag_wins_over_storage_uri_which_wins_over_the_default(folder, monkeypatch):
    assert sources()[0].location == "timm/resnet18.a1_in1k"
    monkeypatch.setenv("STORAGE_URI", f"{folder}/gone")
    with pytest.raises(StartupError, match="no such file or folder"):
        sources()
    monkeypatch.setenv("STORAGE_URI", f"file://{folder}/mount")
    (source,) = sources(model_name="given")
    assert (source.name, source.location) == ("given", str(folder / "mount/digits.mar"))
    assert sources("net.py:build")[0].name == "net"


@pytest.mark.parametrize(
    ("specs", "settings", "message"),
    [
        (["digits.mar", "mount"], {}, "both called 'digits'"),
        (["digits.mar", "fast"], {"model_name": "x"}, "--model-name names one model"),
        (["y=fast"], {"model_name": "x"}, "contradicts"),
        (["fast"], {"model_name": "a/b"}, "can't name a model"),
        (["models/gone.pt2"], {}, "no such file or folder"),
        (["resnet18"], {}, "one of: .*owner/name"),
        (["net.py"], {}, "FILE.py:CALLABLE"),
        (["gone.py:build"], {}, "there is no file gone.py"),
        (["state.pth"], {}, "pass it as --weights"),
        (["."], {}, "holds several models"),
        (["unpacked/MAR-INF"], {}, "holds no model"),
    ],
)
def test_a_bad_spec_is_explained(specs, settings, message):
    with pytest.raises(StartupError, match=message):
        sources(*specs, **settings)


def test_kserves_layout_for_torchserve_stands_for_its_archives(folder):
    assert [source.name for source in sources("kserve")] == ["digits", "pets-v1", "pets-v2"]
    versions = {
        "1.0": {"marName": "pets-v1.mar", "defaultVersion": False},
        "2.0": {"marName": "pets-v2.mar", "defaultVersion": True},
    }
    snapshot = json.dumps({"models": {"pets": versions}}, indent=1)
    escaped = snapshot.replace(":", "\\:").replace("\n", "\\\n")
    (folder / "kserve/config/config.properties").write_text(f"a=b\nmodel_snapshot={escaped}\nc=d")
    (source,) = sources("kserve")
    assert (source.name, source.location) == ("pets", f"{folder}/kserve/model-store/pets-v2.mar")
    assert sources("kserve", model_name="given")[0].name == "given"
    (folder / "kserve/model-store/pets-v2.mar").unlink()
    with pytest.raises(StartupError, match=r"lists pets-v2\.mar, which is not in"):
        sources("kserve")
