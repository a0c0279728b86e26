"""The packages as a user gets them. `make packages` runs this; it needs a package index."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import services
from tests.support.services import ROOT, running, transformer_for

PROJECTS = {
    "pixrelay": ".",
    "pixrelay_transformer": "transformer",
    "pixrelay_predictor": "predictor",
}
PAGES = ["/", "/docs", "/openapi.json", "/static/playground.js", "/static/swagger-ui-bundle.js"]


def sh(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python, self.pixrelay = folder / "bin/python", folder / "bin/pixrelay"
        (self.packages,) = folder.glob("lib/*/site-packages")

    def install(self, *args):
        sh(sys.executable, "-m", "pip", "--python", self.python, "install", "--no-compile", *args)

    def borrow_dependencies(self):
        """Saves installing torch again. The editable installs there are not followed."""
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def becomes_the_command(self, monkeypatch):
        monkeypatch.setattr(services, "PIXRELAY", [str(self.pixrelay)])
        monkeypatch.setattr(services, "ROOT", self.packages.parent)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a commit of the work tree would hold."""
    folder = tmp_path_factory.mktemp("repository")
    listing = sh("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        sh(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    """Each is built from its sdist, which lies beside it."""
    dist = tmp_path_factory.mktemp("dist")
    for project in PROJECTS.values():
        sh(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, repository / project)
    return {package: next(dist.glob(f"{package}-*.whl")) for package in PROJECTS}


@pytest.fixture(scope="module")
def lean(wheels, tmp_path_factory):
    """The transformer, with the dependencies that it declares and no others."""
    environment = Environment(tmp_path_factory.mktemp("lean"))
    environment.install(wheels["pixrelay"], wheels["pixrelay_transformer"])
    return environment


def labels_a_photo(service):
    done = services.run("predict", ROOT / "examples/coffee.jpg", "--url", service.url)
    assert "% espresso" in done.stdout, done.stderr
    for page in PAGES:
        assert service.http.get(page, headers={"accept": "text/html"}).status_code == 200, page


@pytest.mark.parametrize("package", PROJECTS)
def test_every_source_file_and_the_licence_are_packed(package, wheels, repository):
    source, licence = repository / PROJECTS[package] / "src", (ROOT / "LICENSE").read_bytes()
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheels[package]) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
        assert [wheel.read(n) for n in wheel.namelist() if n.endswith("/LICENSE")] == [licence]
    assert f"{package}/py.typed" in files
    with tarfile.open(next(wheels[package].parent.glob(f"{package}-*.tar.gz"))) as sdist:
        assert [member.name for member in sdist if not member.isfile()] == []


def test_the_transformer_brings_no_torch(lean, monkeypatch):
    installed = {path.name.partition("-")[0] for path in lean.packages.glob("*.dist-info")}
    assert "pixrelay_transformer" in installed
    assert not installed & {"torch", "torchvision", "openvino"}
    lean.becomes_the_command(monkeypatch)
    done = services.run("predictor", "--http-port", 0, "--grpc-port", 0)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "pip install" in done.stderr


def test_the_wheels_serve_a_photo(wheels, lean, tmp_path, monkeypatch):
    full = Environment(tmp_path)
    full.install("--no-deps", wheels["pixrelay"], wheels["pixrelay_predictor"])
    full.borrow_dependencies()
    full.becomes_the_command(monkeypatch)
    with running("predictor") as predictor:
        lean.becomes_the_command(monkeypatch)
        with transformer_for(predictor, "grpc-v2") as transformer:
            labels_a_photo(transformer)


def test_a_git_url_serves_a_photo(repository, tmp_path, monkeypatch):
    full, url = Environment(tmp_path), f"git+{repository.as_uri()}"
    full.borrow_dependencies()
    full.install(url, f"{url}#subdirectory=transformer", f"{url}#subdirectory=predictor")
    for package in PROJECTS:
        code = f"import importlib.util as u; print(u.find_spec({package!r}).origin)"
        assert Path(sh(full.python, "-c", code, cwd=tmp_path)).is_relative_to(full.packages)
    full.becomes_the_command(monkeypatch)
    with running("serve") as both:
        labels_a_photo(both)
