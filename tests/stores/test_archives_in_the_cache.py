"""A repository's archive is unpacked in the cache, and leaves nothing there but its copy."""

import json
import zipfile
from dataclasses import replace

from pixrelay.settings import ModelSettings
from pixrelay_predictor.loading import load
from pixrelay_predictor.loading.specs import model_specs


def test_an_unpacked_archive_goes_with_its_version(tmp_path):
    manifest = {"runtime": "python", "model": {"modelName": "m", "handler": "echo.py"}}
    with zipfile.ZipFile(file := tmp_path / "model.mar", "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps(manifest))
        archive.writestr("echo.py", "def handle(data, context): return data")
    cache = tmp_path / "cache"
    (spec,) = model_specs(ModelSettings(model=(str(file),), cache_dir=cache, device="cpu"))
    with spec.held:
        load(replace(spec, version="1", is_only_model=False))
        assert len([*cache.glob("*/echo.py")]) == 1
    assert not [*cache.glob("*/echo.py")]
