"""Archives that must not load."""

import io
import stat
import tarfile
import zipfile

import pytest

from pixrelay.errors import StartupError
from pixrelay.process.ports import free_ports
from pixrelay_predictor.formats.torchserve.archive import read_manifest, unpack
from tests.support.marks import large
from tests.support.services import run
from tests.torchserve.archives import by_hand

pytestmark = pytest.mark.warm_starts


@pytest.fixture
def target(tmp_path):
    (folder := tmp_path / "deep" / "target").mkdir(parents=True)
    return folder


@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "{}/out"])
def test_a_path_stays_inside(tmp_path, target, name):
    archive = by_hand(tmp_path / "m.mar", {name.format(tmp_path): "x"})
    with pytest.raises(StartupError, match="outside the archive"):
        unpack(archive, target)
    assert not list(tmp_path.rglob("*out"))


def test_a_link_in_a_zip(tmp_path, target):
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with pytest.raises(StartupError, match="is a link"):
        unpack(by_hand(tmp_path / "m.mar", {link: str(tmp_path)}), target)


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_link_in_a_tar(tmp_path, target, kind):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = kind, str(tmp_path)
    with tarfile.open(tmp_path / "m.tar.gz", "w:gz") as archive:
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("link/out"), io.BytesIO())
    with pytest.raises(StartupError, match="is a link"):
        unpack(tmp_path / "m.tar.gz", target)
    assert not (tmp_path / "out").exists()


def test_a_bomb(tmp_path, target):
    path = by_hand(tmp_path / "m.mar")
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("zeros", "w") as file,
    ):
        for _ in range(257):
            file.write(bytes(1 << 20))
    with pytest.raises(StartupError, match="unpacks to over 256 MiB"):
        unpack(path, target)
    assert not (target / "zeros").exists()


def test_the_manifest_names_only_its_own_files(tmp_path, target):
    folder = unpack(by_hand(tmp_path / "m.mar", configFile="../other.yaml"), target)
    with pytest.raises(StartupError, match="configFile points outside"):
        read_manifest(folder)


def test_what_is_no_archive(tmp_path, target):
    (path := tmp_path / "m.mar").write_text("<html>")
    with pytest.raises(StartupError, match="neither a zip nor a tar"):
        unpack(path, target)
    zipfile.ZipFile(path, "w").close()
    with pytest.raises(StartupError, match="has no MAR-INF"):
        unpack(path, target)


@pytest.mark.parametrize(
    ("files", "model", "message"),
    [
        (
            {"h.py": "\nimport not_installed", "r.txt": "not_installed"},
            {"requirementsFile": "r.txt"},
            "h.py, line 2: ModuleNotFoundError: No module named 'not_installed'; install what",
        ),
        large({}, {"handler": "clasifier"}, "'clasifier' is neither in the archive nor built in"),
        large({"h.py": "x = 1"}, {}, "must define a function handle, or one class"),
        ({"c.yaml": "batchSize: 0"}, {"configFile": "c.yaml"}, "expected a batchSize from 1"),
    ],
)
def test_start_up_says_why_in_one_line(tmp_path, files, model, message):
    http, grpc = free_ports(2)
    archive = by_hand(tmp_path / "m.mar", files, **model)
    done = run("predictor", "--model", archive, "--http-port", http, "--grpc-port", grpc)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
