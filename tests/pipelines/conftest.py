import pytest

from tests.support.colours import write_colours, write_patches, write_quarters
from tests.support.services import HOPS, every_front, running

CONFIG = """
models:
  tiled: {tile: 100}
  hooked-tiles: {preprocess: tensors.py, tile: 100}
  named: {pipeline: {detect: patches, then: colours}}
  reds: {pipeline: {detect: patches/1, then: quarters, classes: [Red], margin: 0.25}}
  named-tiles: {pipeline: {detect: tiled, then: colours}}
  named-shapes: {pipeline: {detect: shapes, then: colours}}
  counted: {pipeline: {detect: patches, then: colours}, preprocess: hook.py}
"""
HOOK = """
class Preprocess:
    def postprocess(self, data, state, collect, *, answer):
        return [box["classes"][0]["label"] for box in answer]
"""
TENSORS_HOOK = """
import numpy as np

class Preprocess:
    def preprocess(self, body, state, collect):
        return np.zeros((3, 64, 64), np.float32)
"""


@pytest.fixture(scope="session")
def members(tmp_path_factory):
    """The flags that serve a detector, a classifier and an embedder."""
    root = tmp_path_factory.mktemp("members")
    write_patches(root / "patches")
    write_colours(root / "colours", size=16)
    write_quarters(root / "quarters")
    return {name: root / name for name in ("patches", "colours", "quarters")}


@pytest.fixture(scope="session")
def pipeline_fronts(members, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    (folder / "config.yaml").write_text(CONFIG)
    (folder / "hook.py").write_text(HOOK)
    (folder / "tensors.py").write_text(TENSORS_HOOK)
    specs = members | dict.fromkeys(["tiled", "hooked-tiles"], members["patches"])
    specs["shapes"] = write_patches(folder / "shapes", has_details=True)
    models = (f"--model={name}={spec}" for name, spec in specs.items())
    limit = "--max-images=40"
    with (
        running("predictor", *models, "--config", folder / "config.yaml", limit) as predictor,
        every_front(predictor, limit) as fronts,
    ):
        yield fronts


@pytest.fixture(params=["predictor", *HOPS])
def front(request, pipeline_fronts):
    return pipeline_fronts[request.param]
