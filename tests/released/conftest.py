"""The released commit, taken from this repository's history and run in this environment."""

import io
import os
import subprocess
import tarfile

import pytest

from tests.support.services import ROOT

RELEASED = "5ad4d40"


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
