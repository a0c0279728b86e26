"""Who runs, at which setting, on which workloads.

The peers' settings are the fastest found on two cores, with "two" read as "one for each core".
"""

import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bench import apis
from bench.venvs import ROOT, python_of
from bench.workloads import NEAR_EMPTY, PEER_APPS, WORKLOADS, Model
from pixrelay.process.cpus import cpu_count

CORES = cpu_count()
PIXRELAY = str(Path(sys.executable).with_name("pixrelay"))


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, object] = field(default_factory=dict)


# From a model and the first of PORTS_EACH free ports, on which HTTP is expected.
Launch = Callable[[Model, int], list[Command]]
PORTS_EACH = 100


@dataclass(frozen=True)
class Contestant:
    name: str
    title: str
    kind: Literal["ours", "peer", "reference"]  # a peer is a server as normally set up
    launch: Launch | None  # None: the bare work, with no server
    api: apis.Api = apis.PIXRELAY
    venv: str | None = None
    workloads: tuple[str, ...] = tuple(WORKLOADS)


def serve(*flags: str, folder: str | None = None, program: str = PIXRELAY) -> Launch:
    def launch(model: Model, port: int) -> list[Command]:
        spec = model.folder(folder) if folder else model.spec
        where = [f"--http-port={port}", f"--grpc-port={port + 1}", "--model-name=m"]
        task = [f"--task={model.task}"] if model.task else []
        return [Command([program, "serve", f"--model={spec}", *where, *task, *flags])]

    return launch


def _skeleton(model: Model, port: int) -> list[Command]:
    return [
        Command(
            [sys.executable, "-m", "bench.skeleton", role, model.name, str(port)],
            {"PYTHONPATH": ROOT},
        )
        for role in ("predictor", "transformer")
    ]


def _peer(venv: str, argv: list[str], model: Model, port: int, **settings: object) -> Command:
    defaults = {"MODEL": model.name, "WEIGHTS": model.weights, "PORT": port, "OMP_NUM_THREADS": 1}
    if model == NEAR_EMPTY:  # a second thread would only spin
        settings["OMP_NUM_THREADS"] = 1
    return Command([str(python_of(venv)), *argv], {**defaults, "PYTHONPATH": PEER_APPS, **settings})


def _app(venv: str, script: str = "", /, **settings: object) -> Launch:
    argv = [str(PEER_APPS / (script or f"{venv}_app.py"))]
    return lambda model, port: [_peer(venv, argv, model, port, **settings)]


def _kserve_pair(hop: str, workers: int = CORES) -> Launch:
    def launch(model: Model, port: int) -> list[Command]:
        behind = port + 2
        address = f"127.0.0.1:{behind + 1 if hop == 'grpc-v2' else behind}"
        predictor = _app("kserve", "kserve_predictor.py", OMP_NUM_THREADS=CORES)
        transformer = _app(
            "kserve", "kserve_transformer.py", WORKERS=workers, HOP=hop, PREDICTOR=address
        )
        return [*predictor(model, behind), *transformer(model, port)]

    return launch


def _bentoml(model: Model, port: int) -> list[Command]:
    where = [f"--working-dir={PEER_APPS}", "--host=127.0.0.1", f"--port={port}"]
    argv = ["-m", "bentoml", "serve", "bentoml_app:Classifier", *where]
    return [_peer("bentoml", argv, model, port, THREADS=CORES, BENTOML_HOME="home")]


def _with_openvino(venv: str, **settings: object) -> Launch:
    def launch(model: Model, port: int) -> list[Command]:
        return _app(venv, WEIGHTS=model.openvino_xml, WORKERS=CORES, **settings)(model, port)

    return launch


_HOP = ("resnet18", "near-empty")
_RESNET18 = ("resnet18", "12mp", "one-caller")
# Triton's Python backend links to libpython.
_TRITON_PATHS = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"), "PYTRITON_HOME": "$TMPDIR"}

# fmt: off
_ALL = (
    Contestant("pixrelay", "pixrelay", "ours", serve()),
    Contestant("pixrelay-no-metrics", "pixrelay, `--metrics false`", "ours",
               serve("--metrics=false"), workloads=_HOP),
    Contestant("bare", "Bare work, no server", "reference", None,
               workloads=(*_RESNET18, "resnet50", "vit")),
    Contestant("pixrelay-raw", "pixrelay, the photo as the body", "ours",
               serve(), apis.PIXRELAY_RAW, workloads=("near-empty",)),
    Contestant("skeleton", "Skeleton of two services", "reference",
               _skeleton, apis.PIXRELAY_RAW, workloads=("near-empty",)),
    Contestant("mosec", "Mosec", "peer",
               _app("mosec", OMP_NUM_THREADS=CORES, BATCH=4), apis.MOSEC, "mosec",
               (*_RESNET18, "resnet50", "vit", "dinov2", "detr")),
    Contestant("mosec-decoders", "Mosec, a decoder a core", "peer",
               _app("mosec", PRE_WORKERS=CORES), apis.MOSEC, "mosec", ("12mp", "near-empty")),
    Contestant("pixrelay-int8", "pixrelay, INT8 folder", "ours",
               serve(folder="int8"), workloads=("resnet18", "one-caller")),
    Contestant("litserve", "LitServe", "peer",
               _app("litserve", WORKERS=CORES), apis.LITSERVE, "litserve"),
    Contestant("kserve-alone", "KServe predictor alone", "peer",
               _app("kserve", "kserve_predictor.py", WORKERS=CORES), apis.KSERVE_ALONE, "kserve"),
    Contestant("kserve-grpc", "KServe pair, gRPC hop", "peer",
               _kserve_pair("grpc-v2"), apis.KSERVE_PAIR, "kserve"),
    Contestant("pixrelay-v2", "pixrelay, v2 hop", "ours",
               serve("--predictor-protocol=v2"), workloads=_HOP),
    Contestant("kserve-v2", "KServe pair, v2 hop", "peer",
               _kserve_pair("v2"), apis.KSERVE_PAIR, "kserve", _HOP),
    Contestant("pixrelay-v1", "pixrelay, v1 hop", "ours",
               serve("--predictor-protocol=v1"), workloads=_HOP),
    Contestant("kserve-v1", "KServe pair, v1 hop", "peer",
               _kserve_pair("v1", workers=1), apis.KSERVE_PAIR, "kserve", _HOP),
    Contestant("kserve-v1-workers", "KServe pair, v1 hop, a transformer a core", "peer",
               _kserve_pair("v1"), apis.KSERVE_PAIR, "kserve", ("near-empty",)),
    Contestant("pixrelay-folder", "pixrelay, FP32 folder", "ours",
               serve(folder="fp32"), workloads=("resnet18",)),
    Contestant("torchserve", "TorchServe", "peer",
               _app("torchserve", WORKERS=CORES), apis.TORCHSERVE, "torchserve"),
    Contestant("triton", "Triton (PyTriton)", "peer",
               _app("pytriton", OMP_NUM_THREADS=CORES, BATCH=4, **_TRITON_PATHS),
               apis.TRITON, "pytriton"),
    Contestant("pixrelay-torch", "pixrelay, `--engine torch`", "ours",
               serve("--engine=torch"), workloads=("resnet18", "one-caller")),
    Contestant("mlserver", "MLServer", "peer",
               _app("mlserver", WORKERS=0, OMP_NUM_THREADS=CORES), apis.MLSERVER, "mlserver"),
    Contestant("bentoml", "BentoML", "peer", _bentoml, apis.BENTOML, "bentoml"),
    Contestant("mosec-openvino", "Mosec, OpenVINO by hand", "reference",
               _with_openvino("mosec", PRE_WORKERS=CORES), apis.MOSEC, "mosec",
               ("resnet18", "12mp")),
)
# fmt: on
CONTESTANTS = {contestant.name: contestant for contestant in _ALL}
