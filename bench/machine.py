"""The machine that a run takes place on: describing it, and cutting it off from the network."""

import fcntl
import os
import platform
import re
import shutil
import socket
import struct
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import psutil

from bench.contestants import CORES
from bench.processes import launch_environment
from bench.run import Plan
from bench.venvs import REQUIREMENTS
from bench.workloads import CACHE, LARGE_PHOTO, PHOTO

_TOOLS = {"wrk": "wrk", "unshare": "util-linux", "java": "default-jre-headless"}
_TUNING = re.compile("PIXRELAY_|PREDICTOR_|STORAGE_URI|OTEL_|OMP_|MKL_|PYTHONDONTWRITEBYTECODE")
_INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "vnni": "VNNI",
    "bf16": "BF16",
    "amx_tile": "AMX",
}
_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "BENTOML_DO_NOT_TRACK": "True",
    "PIXRELAY_CACHE_DIR": str(CACHE),
}


def require_tools(plan: Plan) -> None:
    needs_java = any(contestant.venv == "torchserve" for contestant in plan.contestants)
    for tool, package in _TOOLS.items():
        if not shutil.which(tool) and (tool != "java" or needs_java):
            sys.exit(f"The benchmark needs {tool}; on Debian, `apt-get install {package}`.")


def use_default_settings() -> None:
    """The caller's variables must not retune a contestant, nor those that our imports have set."""
    given = {k: v for k, v in launch_environment().items() if not _TUNING.match(k)}
    os.environ.clear()
    os.environ.update(given | _ENVIRONMENT)


def restart_without_network(argv: list[str]) -> NoReturn:
    """KServe listens on every interface, and some peers report their use."""
    use_default_settings()
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = ["unshare", *user, "--net", "--mount", sys.executable, "-u", *argv]
    os.execvpe(command[0], command, direct | {"HF_HUB_OFFLINE": "1"})


def furnish_namespaces() -> None:
    """Bring loopback up, and let shared memory that a peer leaves behind go with the run."""
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def describe(plan: Plan) -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    vectors = [name for flag, name in _INSTRUCTIONS.items() if flag in cpuinfo]
    wrk = subprocess.run(["wrk", "--version"], capture_output=True, text=True).stdout.split()[:2]
    ours = [f"{name} {version(name)}" for name in ("torch", "openvino", "pillow")]
    venvs = dict.fromkeys(contestant.venv for contestant in plan.contestants if contestant.venv)
    kilobytes = [f"{photo.stat().st_size / 1000:,.0f} KB" for photo in (PHOTO, LARGE_PHOTO)]
    longer = [
        f"{w.duel_factor} times that on {w.title}" for w in plan.workloads if w.duel_factor > 1
    ]
    windows = [f"{w.title}: {plan.seconds or w.seconds:g} s" for w in plan.workloads if w.seconds]
    return {
        "Release": version("pixrelay"),
        "Processor": f"{model[1] if model else platform.machine()} ({', '.join(vectors)})",
        "Cores": f"{CORES}, shared by the server and the load",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Software": ", ".join([f"Python {platform.python_version()}", *ours, " ".join(wrk)]),
        "Peers": ", ".join(REQUIREMENTS[name][0].replace("==", " ") for name in venvs),
        "Photos": "examples/coffee.jpg, {}; the 12 MP photo, {}".format(*kilobytes),
        "Rounds": str(plan.rounds),
        "Duels": ", ".join([f"{plan.duel_seconds:g} s a side", *longer]),
        "Windows": "; ".join(windows),
    }
