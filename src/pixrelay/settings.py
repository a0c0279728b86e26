"""Every setting, defined once. Flags, variables, `--help` and the manual are made from these."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import click

from pixrelay.errors import StartupError

T = TypeVar("T")
MIB = 1 << 20
DEFAULT_MODEL = "timm/resnet18.a1_in1k"
REQUESTS_PER_MODEL = 128
BUFFERED_BYTES = 192 * MIB
DECODE_BYTES = 512 * MIB
CACHE_BYTES = 10240 * MIB
PROTOCOLS = ("grpc-v2", "v2", "v1")
# Each task has a file in tasks/. A model gets the first task that recognises it.
TaskName = Literal["classification", "detection", "segmentation", "embedding", "raw"]
TASKS: tuple[TaskName, ...] = get_args(TaskName)
BoxLayout = Literal[
    "detr",
    "detr_sigmoid",
    "torchvision",
    "mmdeploy",
    "yolov5",
    "yolox",
    "yolov8",
    "yolov10",
    "rtdetr",
]
Scores = Literal["softmax", "sigmoid", "none"]

KEY = re.compile(r"[ -~]+")  # it must fit in a header; an empty key would leave a service open
_COUNT = click.IntRange(min=1)
_PORT = click.IntRange(0, 65535)
_SECONDS = click.FloatRange(min=0, min_open=True)
_SHARE = click.FloatRange(0, 1)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def size(value: object) -> int:
    """A number of bytes, or a size as Kubernetes and people write it: 512Mi, 1GiB, 1.5 GB."""
    found = re.fullmatch(r"(?i)(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).strip())
    # Kubernetes reads a lone "m" as a thousandth and Docker as a mebibyte, so it is refused.
    if found and not found[0].endswith("m"):
        number, prefix, is_binary = found.groups("")
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if total := int(float(number) * (1024 if is_binary else 1000) ** power):
            return total
    raise click.BadParameter(f"expected bytes, or a size such as 512Mi or 1GiB, got {value!r}")


class _Files(click.Path):
    """In an environment variable, files are separated by spaces, or by colons as in PATH."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(os.pathsep, " ").split()


def choice(*choices: str) -> "click.Choice[str]":
    return click.Choice(choices, case_sensitive=False)


def setting(
    default: T,
    kind: Any,
    text: str,
    *,
    flags: tuple[str, ...] = (),
    variables: tuple[str, ...] = (),
    metavar: str | None = None,
    is_single: bool = False,
) -> T:
    """Declares a setting. `flags` and `variables` add to the names derived from the field's.

    A flag that is given twice takes its last value, or is refused if `is_single`.
    """
    about = {"type": kind, "help": text, "flags": flags, "variables": variables, "metavar": metavar}
    return field(default=default, metadata=about | {"is_single": is_single})


@dataclass(frozen=True, kw_only=True)
class DescriptionSettings:
    """Settings that override what a model states about itself."""

    model_name: str | None = setting(
        None,
        str,
        "The model's name in the routes. Default: the model's short name, or on a transformer, "
        "the predictor's names.",
    )
    task: TaskName | None = setting(
        None,
        choice(*TASKS),
        "The kind of answer that an image gets. Default: inferred from the model, else raw.",
    )
    scores: Scores | None = setting(
        None,
        choice(*get_args(Scores)),
        "The function that turns a classifier's outputs into scores. Default: inferred from the "
        "model, else softmax.",
    )
    recipe: str | None = setting(
        None,
        str,
        "How a photo is preprocessed: imagenet, or a recipe's fields as YAML. Default: inferred "
        "from the model.",
        metavar="RECIPE",
    )
    labels: Path | None = setting(
        None, FILE, "File of class names: one per line, or JSON, YAML or CSV."
    )
    config: Path | None = setting(
        None, FILE, "YAML file with the recipe, labels and tensor contract."
    )


@dataclass(frozen=True, kw_only=True)
class ServerSettings(DescriptionSettings):
    host: str = setting("127.0.0.1", str, "Address to listen on.")
    http_port: int = setting(8080, _PORT, "Port for REST v1 and v2.")
    grpc_port: int = setting(8081, _PORT, "Port for gRPC v2.")
    preprocess: Path | None = setting(None, FILE, "Python file with a Preprocess class.")
    request_timeout: float = setting(60.0, _SECONDS, "Seconds that a request may take.")
    read_timeout: float = setting(
        20.0,
        _SECONDS,
        "Seconds that a caller may take to send its headers, or may pause in its body.",
    )
    drain_delay: float = setting(
        0.0,
        click.FloatRange(min=0),
        "Seconds to keep serving after SIGTERM, while readiness fails.",
    )
    max_body_bytes: int = setting(64 * MIB, size, "Largest request body, after decompression.")
    max_pixels: int = setting(256_000_000, _COUNT, "Most pixels in an image.")
    max_images: int = setting(256, _COUNT, "Most images in a request.")
    memory_limit: int | None = setting(
        None, size, "Memory for all of the command's processes. Default: the container's limit."
    )
    max_concurrent_requests: int | None = setting(
        None,
        _COUNT,
        "Most in-flight requests, over all models; more get 429. "
        f"Default: {REQUESTS_PER_MODEL} for each model.",
    )
    max_buffered_bytes: int | None = setting(
        None,
        size,
        "Most bytes of bodies and tensors that in-flight requests may hold; more get 429. "
        f"Default: {BUFFERED_BYTES // MIB} MiB, unless a memory limit bounds them.",
    )
    max_decode_bytes: int | None = setting(
        None,
        size,
        "Most memory that concurrent image decodes may use; further decodes wait. "
        f"Default: {DECODE_BYTES // MIB} MiB, unless a memory limit bounds it.",
    )
    hang_timeout: float = setting(
        120.0, _SECONDS, "Seconds that one batch or hook may run before liveness fails."
    )
    api_key: str | None = setting(
        None, str, "API key that callers must send. Health probes need no key."
    )
    api_key_file: tuple[Path, ...] = setting(
        (),
        _Files(dir_okay=False, path_type=Path),
        "File of API keys, one per line, reread when it changes; repeatable. Overrides --api-key.",
    )
    tls_cert: Path | None = setting(
        None, FILE, "PEM certificate chain. With it, both ports use TLS."
    )
    tls_key: Path | None = setting(None, FILE, "PEM private key of --tls-cert.")
    metrics: bool = setting(True, bool, "Count and time requests for /metrics.")
    log_format: Literal["text", "json"] = setting(
        "text", choice("text", "json"), "Format of log lines."
    )
    log_level: str = setting(
        "info",
        choice("debug", "info", "warning", "error"),
        "Lowest level that is logged. At debug, every request is.",
    )
    otlp_endpoint: str | None = setting(
        None,
        str,
        "OpenTelemetry collector (OTLP over HTTP) to send traces to.",
        variables=("OTEL_EXPORTER_OTLP_ENDPOINT",),
        metavar="URL",
    )
    record: str | None = setting(
        None,
        str,
        "Folder, or s3://, gs:// or az:// URL, that gets a sample of the callers' photos with "
        "their answers.",
        metavar="PLACE",
    )
    record_share: float = setting(0.01, _SHARE, "Share of requests that --record keeps.")
    record_below: float | None = setting(
        None, _SHARE, "Top score below which --record always keeps a photo."
    )
    record_limit: int = setting(
        1024 * MIB, size, "Size at which a --record folder takes no more photos."
    )

    def __post_init__(self) -> None:
        for name in ("record_share", "record_below"):
            value, flag = getattr(self, name), f"--{name.replace('_', '-')}"
            if not 0 <= (value or 0) <= 1:
                raise StartupError(f"{flag}: expected a number from 0 to 1, got {value}")
            if value != getattr(ServerSettings, name) and not self.record:
                raise StartupError(f"{flag} needs --record")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise StartupError("--tls-cert and --tls-key must be given together")
        if self.api_key is not None and not KEY.fullmatch(self.api_key.strip()):
            raise StartupError("--api-key: expected one line of printable ASCII")
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise StartupError(f"--{name.replace('_', '-')}: expected seconds, got {value}")


@dataclass(frozen=True, kw_only=True)
class TransformerSettings(ServerSettings):
    predictor_host: str | None = setting(
        None,
        str,
        "The predictor's address; required. The port defaults to 80, or 443 with TLS. Traffic is "
        "balanced over every IP address of the host. Separate several hosts with commas.",
        variables=("PREDICTOR_HOST",),
        metavar="HOST[:PORT]",
    )
    predictor_grpc_host: str | None = setting(
        None,
        str,
        "The predictor's address when the protocol is grpc-v2. Default: --predictor-host.",
        variables=("PREDICTOR_GRPC_HOST",),
        metavar="HOST[:PORT]",
    )
    predictor_protocol: str = setting(
        "grpc-v2",
        choice(*PROTOCOLS),
        "Protocol for calls to the predictor.",
        flags=("--protocol",),
        variables=("PREDICTOR_PROTOCOL",),
    )
    predictor_tls: bool = setting(
        False, bool, "Use TLS for calls to the predictor.", flags=("--predictor-use-ssl",)
    )
    predictor_ca: Path | None = setting(
        None, FILE, "PEM file of CAs to trust for the predictor; implies --predictor-tls."
    )
    wire_dtype: str = setting(
        "FP32",
        choice("FP32", "FP16", "UINT8"),
        "Data type of image tensors that are sent to the predictor in binary.",
    )
    input_name: str | None = setting(
        None, str, "Name of the predictor's input. Default: from its metadata, else input-0."
    )
    forward_header: tuple[str, ...] = setting(
        (), str, "Another request header to pass to the predictor; repeatable.", metavar="NAME"
    )
    workers: int | None = setting(
        None,
        click.IntRange(min=0),  # KServe passes containerConcurrency, where 0 means any
        "Number of worker processes. Default, or 0: one for every 4 cores (16 under serve), if "
        "each gets 1 GiB of memory, and at most 8.",
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(DescriptionSettings):
    """Which model to load and how to run it."""

    model: tuple[str, ...] = setting(
        (),
        str,
        "Hugging Face id, folder, torchvision:NAME, FILE.pt2, TorchScript file, FILE.py:CALLABLE, "
        "FILE.onnx, FILE.mar, or an s3://, gs://, az:// or https:// URL; repeatable, as "
        f"NAME=SPEC too. Default: STORAGE_URI, else {DEFAULT_MODEL}.",
        metavar="[NAME=]SPEC",
    )
    weights: Path | None = setting(None, FILE, "State dict or checkpoint to load into the model.")
    weights_key: str | None = setting(
        None,
        str,
        "Entry or prefix of the checkpoint that holds the weights. Default: the one that fits.",
        metavar="KEY",
    )
    engine: Literal["auto", "torch", "openvino", "onnxruntime"] = setting(
        "auto",
        choice("auto", "torch", "openvino", "onnxruntime"),
        "What runs the model. On a CPU, auto picks OpenVINO if its outputs match those of torch, "
        "or of ONNX Runtime for an ONNX file.",
    )
    device: str = setting(
        "auto", str, "Where the model runs: auto (CUDA when present), cpu, cuda or cuda:N."
    )
    precision: str = setting(
        "FP32", choice("FP32", "FP16", "BF16"), "Data type that the model computes in."
    )
    cache_dir: Path | None = setting(
        None,
        click.Path(file_okay=False, path_type=Path),
        "Where conversions and downloads are kept. Default: pixrelay in the user's cache folder.",
    )
    cache_limit: int = setting(
        CACHE_BYTES,
        size,
        "Size limit of --cache-dir. The least recently used entries are deleted first, but never "
        "one that is in use.",
    )
    max_batch_size: int = setting(8, _COUNT, "Most rows (images) in one batch.")


@dataclass(frozen=True, kw_only=True)
class PredictorSettings(ServerSettings, ModelSettings):
    max_queue_size: int = setting(
        256, _COUNT, "Most rows that may wait in a model's queue; further requests get 429."
    )
    model_repository: str | None = setting(
        None,
        str,
        "Folder, or s3://, gs:// or az:// URL, that holds NAME/VERSION/model.*; replaces --model.",
        metavar="PLACE",
        is_single=True,  # Triton takes several, and their models must not go missing unnoticed
    )
    model_control: Literal["none", "poll", "lazy", "explicit"] = setting(
        "none",
        choice("none", "poll", "lazy", "explicit"),
        "When the repository is reread. none: never. poll: every 5 s. explicit: on a call to load "
        "a model. lazy: like poll, but a model is loaded by its first request, and idle ones are "
        "evicted to make room.",
        flags=("--model-control-mode",),
    )
    load_model: tuple[str, ...] = setting(
        (),
        str,
        "With explicit or lazy control, a model to load at start-up, or * for all; repeatable. It "
        "is never evicted.",
        metavar="NAME",
    )
    max_loaded_models: int | None = setting(
        None,
        _COUNT,
        "With lazy control, the most models in memory at once. Default: as many as --memory-limit "
        "allows.",
    )
    exit_on_error: bool = setting(
        True,
        bool,
        "Exit if a model in the repository can't be served at start-up. If false, serve the other "
        "models.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.load_model and self.model_control not in ("explicit", "lazy"):
            raise StartupError("--load-model needs --model-control explicit or lazy")
        if most := self.max_loaded_models:
            if self.model_control != "lazy":
                raise StartupError("--max-loaded-models needs --model-control lazy")
            if "*" in self.load_model or len({*self.load_model}) > most:
                raise StartupError(f"--load-model pins more than --max-loaded-models {most}")
        if self.model_control != "none" and not self.model_repository:
            raise StartupError("--model-control needs --model-repository")
        for name in ("model", "model_name", "labels", "weights"):
            if self.model_repository and getattr(self, name):
                raise StartupError(
                    f"--{name.replace('_', '-')} can't go with --model-repository, where each "
                    "version has its own"
                )
