"""One odd place in a folder hides no other."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pixrelay.stores import Entry
from pixrelay.stores.folder import Folder
from pixrelay_predictor.storage.layout import group_by_model
from tests.repository.support import add_version, write_onnx
from tests.support.services import run

LIST = "import sys, pathlib, pixrelay.stores.folder as f; " + (
    "print([(e.path, e.fault) for e in f.Folder(pathlib.Path(sys.argv[1])).entries()])"
)


def may(*command):
    return sys.platform == "linux" and not subprocess.run([*command, "true"]).returncode


@pytest.fixture
def models(tmp_path):
    for path in ("models/a/1/model.pt", "models/b/1/model.pt", "private/key"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).touch()
    return tmp_path / "models"


def test_links_that_lead_back_are_skipped_and_others_followed(models):
    links = {"up": "..", "again": "..", "root": "../..", "out": "../../..", "top": "/"}
    for name, target in (links | {"self": "self", "gone": "nowhere", "same": "model.pt"}).items():
        (models / "a/1" / name).symlink_to(target)
    (models / "b/2").symlink_to("1")
    found = [entry.path for entry in Folder(models).entries()]
    assert found == ["a/1/model.pt", "a/1/same", "b/1/model.pt", "b/2/model.pt"]


def test_an_unreadable_folder_is_one_fault(models):
    (models / "a/1").chmod(0)
    (models / "b/config.yaml").symlink_to("../a/1/model.pt")  # it must not look deleted
    # Root reads everything, unless it gives up its capabilities.
    plain = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.geteuid() == 0 else ()
    found = subprocess.check_output([*plain, sys.executable, "-c", LIST, models], text=True)
    (models / "a/1").chmod(0o700)
    denied = "Permission denied"
    expected = [("a/1/", denied), ("b/1/model.pt", ""), ("b/config.yaml/", denied)]
    assert found.strip() == str(expected)
    listings, _ = group_by_model(Entry(path, 0, "", fault) for path, fault in expected)
    assert [listing.fault for listing in listings.values()] == ["", f"config.yaml: {denied}"]


def test_a_file_is_created_once(tmp_path):
    folder = Folder(tmp_path / "new")
    assert [folder.create("a", content) for content in (b"first", b"second")] == [True, False]
    assert (folder.get("a"), os.listdir(tmp_path / "new")) == (b"first", ["a"])  # noqa: PTH208


def test_models_behind_another_containers_root_are_served(tmp_path):
    """KServe's oci:// links /mnt/models to a path that only its other container has."""
    if not may("unshare", "-Urm"):
        pytest.skip("needs a mount namespace")
    add_version(image := tmp_path / "image", 1)
    write_onnx(image / "net/1/model.onnx")
    (mounted := tmp_path / "mounted").mkdir()
    script = f"mount --bind {image} {mounted} && echo && read _"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-Urm", "sh", "-c", script], **pipes) as container:
        container.stdout.readline()
        (link := tmp_path / "models").symlink_to(f"/proc/{container.pid}/root{mounted}")
        assert not Path(link / "colours").resolve().exists()
        assert [e.path for e in Folder(link).entries()] == [e.path for e in Folder(image).entries()]
        done = run("check", "--model", link / "colours/1", "--model", f"net={link}/net/1")
    assert done.returncode == 0, done.stderr
