"""A virtual environment for each peer, made on demand: `python -m bench.venvs NAME...`.

The peers' dependencies conflict with ours and with each other's. Only what a peer doesn't bring
itself (torch, above all) comes from the project's environment.
"""

import fcntl
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENVS = ROOT / ".venv-peers"
REQUIREMENTS = {
    "kserve": ["kserve==0.21.0"],
    "pytriton": ["nvidia-pytriton==0.7.0"],
    "torchserve": ["torchserve==0.12.0", "torch-model-archiver==0.12.0"],
    "mosec": ["mosec==0.9.8"],
    "litserve": ["litserve==0.2.19"],
    # It doesn't start with a later uvloop, and pip finds no set of OpenTelemetry's by itself.
    "mlserver": [
        "mlserver==1.7.1",
        "uvloop==0.21.0",
        *(f"opentelemetry-instrumentation-{part}==0.60b0" for part in ("fastapi", "grpc")),
    ],
    "bentoml": ["bentoml==1.4.40"],
    # Its extra `torch` would install another torch. It can't read transformers 5's features.
    "infinity": ["infinity-emb[server]==0.0.78", "transformers[sentencepiece]==4.57.6"],
    # The libraries that `make test-large` compares with. Ultralytics is under the AGPL, so nothing
    # of ours depends on it.
    "references": ["ultralytics==8.4.190", "sahi==0.12.8", "supervision==0.34.3", "pycocotools"],
}
_EXTEND_OURS = {"references"}  # they see all of our packages, pixrelay too, and so install no torch


def python_of(name: str) -> Path:
    return VENVS / name / "bin" / "python"


def ensure(name: str) -> None:
    folder = VENVS / name
    stamp, wanted = folder / "installed", "\n".join(REQUIREMENTS[name])
    VENVS.mkdir(exist_ok=True)
    with (VENVS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == wanted:
            return
        print(f"Installing {', '.join(REQUIREMENTS[name])} in {folder}", flush=True)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        pip = ["nice", str(python_of(name)), "-m", "pip", "--disable-pip-version-check"]
        link = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)})) / "project.pth"
        ours = sysconfig.get_path("purelib")
        if name in _EXTEND_OURS:
            link.write_text(f"import site; site.addsitedir({ours!r})\n")
        subprocess.run([*pip, "install", "--quiet", *REQUIREMENTS[name]], check=True)
        if name not in _EXTEND_OURS:  # linked last, so that pip chose without seeing our packages
            link.write_text(ours + "\n")
        stamp.write_text(wanted)


if __name__ == "__main__":
    names = sys.argv[1:]
    if not names or not REQUIREMENTS.keys() >= set(names):
        sys.exit(f"usage: python -m bench.venvs NAME...  (of {', '.join(REQUIREMENTS)})")
    for name in names:
        ensure(name)
