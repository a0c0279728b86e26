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
}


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
        subprocess.run([*pip, "install", "--quiet", *REQUIREMENTS[name]], check=True)
        # Linked last, so that pip chose the peer's dependencies without seeing ours.
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
        stamp.write_text(wanted)


if __name__ == "__main__":
    names = sys.argv[1:]
    if not names or not REQUIREMENTS.keys() >= set(names):
        sys.exit(f"usage: python -m bench.venvs NAME...  (of {', '.join(REQUIREMENTS)})")
    for name in names:
        ensure(name)
