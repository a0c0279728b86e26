"""Who runs, at which setting, on which workloads.

The peers' settings are the fastest found on two cores, with "two" read as "one for each core".
"""

import os
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from bench import apis
from bench.venvs import ROOT, python_of
from bench.workloads import NEAR_EMPTY, PEER_APPS, Model
from pixrelay.process.cpus import cpu_count
from pixrelay.settings import ServerSettings

CORES = cpu_count()
PIXRELAY = str(Path(sys.executable).with_name("pixrelay"))


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, object] = field(default_factory=dict)


# From a model and the first of PORTS_EACH free ports, on which HTTP is expected.
Launch = Callable[[Model, int], list[Command]]
PORTS_EACH = 100
_RESNET18 = ("resnet18", "12mp", "one-caller")
_LARGER = ("resnet50", "vit", "dinov2", "detr")
_USUAL = (*_RESNET18, "near-empty", *_LARGER)
_SIGLIP = ("siglip-photos", "siglip-texts")


@dataclass(frozen=True)
class Contestant:
    name: str
    title: str
    kind: Literal["ours", "peer", "tuned", "released"]  # a peer is a server as normally set up
    launch: Launch
    api: apis.Api = apis.PIXRELAY
    venv: str | None = None
    workloads: tuple[str, ...] = _USUAL
    folder: str | None = None  # the build of the `optimize` folder that it serves
    record_share: float = 0  # of the requests, which it records to SeaweedFS

    def run_by(self, command: Path) -> "Contestant":
        """One of ours, from the `pixrelay` command of another install."""

        def launch(model: Model, port: int) -> list[Command]:
            return [replace(c, argv=[str(command), *c.argv[1:]]) for c in self.launch(model, port)]

        return replace(self, launch=launch)


def _listening_on(port: int) -> list[str]:
    return [f"--http-port={port}", f"--grpc-port={port + 1}"]


def model_flags(model: Model) -> list[str]:
    task = [f"--task={model.task}"] if model.task else []
    return [f"--model={model.spec}", *task, *[f"--weights={model.weights}"] * model.is_seeded]


def serve(*flags: str, folder: str | None = None, service: str = "serve") -> Launch:
    def launch(model: Model, port: int) -> list[Command]:
        what = [f"--model={model.folder(folder)}"] if folder else model_flags(model)
        return [Command([PIXRELAY, service, *what, "--model-name=m", *_listening_on(port), *flags])]

    return launch


def _two_commands(model: Model, port: int) -> list[Command]:
    """As `serve`, with the predictor first, so that its CPU time can be told apart."""
    hosts = [
        f"--predictor-host=127.0.0.1:{port + 2}",
        f"--predictor-grpc-host=127.0.0.1:{port + 3}",
    ]
    transformer = Command([PIXRELAY, "transformer", *hosts, *_listening_on(port)])
    return [*serve(service="predictor")(model, port + 2), transformer]


def _pipeline(name: str, title: str, folder: str, *, is_by_client: bool = False) -> Contestant:
    """The client calls the same command's two models by their own names."""

    def launch(model: Model, port: int) -> list[Command]:
        shelf, own_port = PEER_APPS.with_name("shelf"), port + 2 * is_by_client
        models = f"--model=shelf={shelf}.py:Detector", f"--model=species={model.folder(folder)}"
        argv = [PIXRELAY, "serve", *models, f"--config={shelf}.yaml", *_listening_on(own_port)]
        wiring: dict[str, object] = {"PORT": port, "SERVER": f"127.0.0.1:{own_port}"}
        client = Command([sys.executable, str(PEER_APPS / "cropping_client.py")], wiring)
        return [Command(argv), *[client] * is_by_client]

    return Contestant(name, title, "ours", launch, workloads=("pipeline",), folder=folder)


def _peer(venv: str, argv: list[str], model: Model, port: int, **settings: object) -> Command:
    defaults = {"MODEL": model.name, "WEIGHTS": model.weights, "PORT": port, "OMP_NUM_THREADS": 1}
    if model == NEAR_EMPTY:  # a second thread would only spin
        settings["OMP_NUM_THREADS"] = 1
    return Command([str(python_of(venv)), *argv], {**defaults, "PYTHONPATH": PEER_APPS, **settings})


def _app(venv: str, script: str = "", /, **settings: object) -> Launch:
    argv = [str(PEER_APPS / (script or f"{venv}_app.py"))]
    return lambda model, port: [_peer(venv, argv, model, port, **settings)]


def _kserve_pair(model: Model, port: int) -> list[Command]:
    behind = port + 2
    predictor = _app("kserve", "kserve_predictor.py", OMP_NUM_THREADS=CORES)
    transformer = _app(
        "kserve", "kserve_transformer.py", WORKERS=CORES, PREDICTOR=f"127.0.0.1:{behind + 1}"
    )
    return [*predictor(model, behind), *transformer(model, port)]


def _bentoml(model: Model, port: int) -> list[Command]:
    where = [f"--working-dir={PEER_APPS}", "--host=127.0.0.1", f"--port={port}"]
    argv = ["-m", "bentoml", "serve", "bentoml_app:Classifier", *where]
    return [_peer("bentoml", argv, model, port, THREADS=CORES, BENTOML_HOME="home")]


def _infinity(
    name: str, title: str, *flags: str, threads: int, workloads: tuple[str, ...] = _SIGLIP
) -> Contestant:
    def launch(model: Model, port: int) -> list[Command]:
        argv = [
            *(str(PEER_APPS / "infinity_app.py"), "v2"),
            *(f"--model-id={model.spec}", "--served-model-name=m"),
            *("--host=127.0.0.1", f"--port={port}", "--url-prefix=/v1", "--log-level=warning"),
            *("--device=cpu", "--no-model-warmup", "--no-trust-remote-code", *flags),
        ]
        private = {"DO_NOT_TRACK": 1, "INFINITY_ANONYMOUS_USAGE_STATS": 0}
        return [_peer("infinity", argv, model, port, OMP_NUM_THREADS=threads, **private)]

    return Contestant(name, title, "peer", launch, venv="infinity", workloads=workloads)


def _tuned(name: str, title: str, folder: str, batch: int, *workloads: str) -> Contestant:
    def launch(model: Model, port: int) -> list[Command]:
        settings = {"FOLDER": model.folder(folder), "WORKERS": CORES, "BATCH": batch}
        return _app("mosec", "mosec_tuned_app.py", **settings)(model, port)

    return Contestant(name, title, "tuned", launch, apis.MOSEC, "mosec", workloads, folder)


def _ours(
    name: str,
    title: str,
    flag: str,
    *workloads: str,
    folder: str | None = None,
    service: str = "serve",
) -> Contestant:
    launch = serve(*flag.split(), folder=folder, service=service)
    return Contestant(name, title, "ours", launch, apis.PIXRELAY_RAW, None, workloads, folder)


def _recording(name: str, title: str, share: float) -> Contestant:
    def launch(model: Model, port: int) -> list[Command]:
        (service,) = serve(f"--record-share={share}")(model, port)
        path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        argv = [sys.executable, "-m", "bench.recording", *service.argv]
        return [Command(argv, {"PYTHONPATH": path})]

    return Contestant(name, title, "ours", launch, workloads=("recording",), record_share=share)


_UINT8 = "--wire-dtype=UINT8"
_REPLICAS = f"--device-id={','.join(map(str, range(CORES)))}"
# Triton's Python backend links to libpython.
_TRITON_PATHS = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"), "PYTRITON_HOME": "$TMPDIR"}

# fmt: off
_ALL = (
    Contestant("pixrelay", "pixrelay", "ours", serve(),
               workloads=(*_USUAL, "faster-rcnn", *_SIGLIP, "recording")),
    _recording("pixrelay-record", "pixrelay, recording", ServerSettings.record_share),
    _recording("pixrelay-record-all", "pixrelay, recording every request", 1),
    _ours("pixrelay-uint8", "pixrelay, UINT8 hop", _UINT8, "resnet18", "12mp", "near-empty"),
    _tuned("tuned", "Tuned server", "fp32", 1, "resnet18", "12mp"),
    _tuned("tuned-batches", "Tuned server, batches", "fp32", 4, "resnet18", "12mp"),
    Contestant("mosec", "Mosec", "peer",
               _app("mosec", OMP_NUM_THREADS=CORES, BATCH=4), apis.MOSEC, "mosec",
               (*_RESNET18, *_LARGER)),
    Contestant("mosec-decoders", "Mosec, a decoder a core", "peer",
               _app("mosec", PRE_WORKERS=CORES), apis.MOSEC, "mosec", ("12mp", "near-empty")),
    _ours("pixrelay-int8", "pixrelay, INT8", "", "resnet18", "resnet50", folder="int8"),
    _ours("predictor-int8", "pixrelay's predictor alone, INT8", "", "resnet18",
          folder="int8", service="predictor"),
    _tuned("tuned-int8", "Tuned server, INT8", "int8", 1, "resnet18", "resnet50"),
    _tuned("tuned-int8-batches", "Tuned server, INT8, batches", "int8", 4, "resnet18", "resnet50"),
    _ours("pixrelay-optimized", "pixrelay, optimized", "", "vit", "dinov2", "detr", *_SIGLIP,
          folder="optimized"),
    _tuned("tuned-optimized", "Tuned server, optimized", "optimized", 1, "detr"),
    Contestant("litserve", "LitServe", "peer",
               _app("litserve", WORKERS=CORES), apis.LITSERVE, "litserve"),
    Contestant("kserve-alone", "KServe predictor alone", "peer",
               _app("kserve", "kserve_predictor.py", WORKERS=CORES), apis.KSERVE_ALONE, "kserve"),
    Contestant("kserve-grpc", "KServe pair, gRPC hop", "peer",
               _kserve_pair, apis.KSERVE_PAIR, "kserve"),
    _ours("pixrelay-v2", "pixrelay, v2 hop", "--predictor-protocol=v2", "near-empty"),
    _ours("pixrelay-v1", "pixrelay, v1 hop", "--predictor-protocol=v1", "near-empty"),
    _ours("pixrelay-folder", "pixrelay, FP32 folder", "", "resnet18", folder="fp32"),
    Contestant("torchserve", "TorchServe", "peer",
               _app("torchserve", WORKERS=CORES), apis.TORCHSERVE, "torchserve"),
    Contestant("triton", "Triton (PyTriton)", "peer",
               _app("pytriton", OMP_NUM_THREADS=CORES, BATCH=4, **_TRITON_PATHS),
               apis.TRITON, "pytriton"),
    _ours("pixrelay-torch", "pixrelay, `--engine torch`", "--engine=torch",
          "resnet18", "faster-rcnn"),
    Contestant("mlserver", "MLServer", "peer",
               _app("mlserver", WORKERS=0, OMP_NUM_THREADS=CORES), apis.MLSERVER, "mlserver"),
    Contestant("bentoml", "BentoML", "peer", _bentoml, apis.BENTOML, "bentoml"),
    _infinity("infinity", "Infinity", "--batch-size=8", threads=CORES),
    _infinity("infinity-replicas", "Infinity, a replica a core", "--batch-size=4", _REPLICAS,
              threads=1),
    _infinity("infinity-int8", "Infinity, INT8", "--batch-size=4", _REPLICAS, "--dtype=int8",
              threads=1, workloads=("siglip-photos",)),  # its vectors of texts are too far off
    _pipeline("pipeline", "pixrelay's pipeline", "fp32"),
    _pipeline("cropping-client", "A client that crops", "fp32", is_by_client=True),
    _pipeline("pipeline-int8", "pixrelay's pipeline, INT8", "int8"),
    _pipeline("cropping-client-int8", "A client that crops", "int8", is_by_client=True),
    Contestant("pair", "pixrelay", "ours", _two_commands, apis.PIXRELAY_RAW, None, ("crowd",)),
    Contestant("released-pair", "pixrelay 0.2.0", "released",
               _two_commands, apis.PIXRELAY_RAW, None, ("crowd",)),
)
# fmt: on
CONTESTANTS = {contestant.name: contestant for contestant in _ALL}
