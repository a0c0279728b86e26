"""The last release, taken from this repository's history and run in this environment.

`repository/` holds stored formats, so never write it again. 0.2.0's `pixrelay optimize` wrote the
folders of `boxes`, `masks`, `tags` and `vectors`, in format 2. The other models are laid out as its
manual says. Each model goes by an image's mean colour.
"""

import io
import os
import shutil
import subprocess
import tarfile

import pytest

from tests.support.services import ROOT, running
from tests.torchserve.archives import by_hand

RELEASED = "56b6cfc"
HANDLER = """
def handle(rows, context):
    if rows:
        context.set_response_header(0, "x-note", "hello")
        return [{name: len(value) for name, value in row.items()} for row in rows]
"""


@pytest.fixture(scope="session")
def released_tree(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"it needs the commit {RELEASED}, which a shallow clone lacks")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


@pytest.fixture(scope="session")
def released(released_tree):
    """The variables with which a process imports the released code in place of ours."""
    folders = ("src", "transformer/src", "predictor/src")
    return {"PYTHONPATH": os.pathsep.join(str(released_tree / folder) for folder in folders)}


@pytest.fixture(scope="module")
def predictors(released, tmp_path_factory):
    """Each release's predictor, on one repository that also has a folder of format 1."""
    root = tmp_path_factory.mktemp("models") / "repository"
    shutil.copytree(ROOT / "tests/released/repository", root)
    shutil.copytree(ROOT / "tests/predictor/optimized_v1", root / "first/1")
    (root / "first/config.yaml").write_text(
        "version: 1\nlabels: [a, b, c]\nrecipe: {channels: BGR}"
    )
    (root / "archive/1").mkdir(parents=True)
    by_hand(root / "archive/1/model.mar", {"h.py": HANDLER}, modelName="archive")
    flags = "--model-repository", root, "--cache-dir"
    with (
        running("predictor", *flags, root.with_name("old"), env=released, wait_for=None) as old,
        running("predictor", *flags, root.with_name("new")) as new,
    ):
        old.wait_for("/v2/health/ready")
        yield {"old": old, "new": new}
