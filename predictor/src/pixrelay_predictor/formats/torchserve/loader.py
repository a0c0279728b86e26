"""From an archive to an initialised handler, with the context that the `ts` package defines."""

import importlib
import logging
import os
import shutil
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import dataclass, replace
from importlib.util import find_spec
from multiprocessing.util import Finalize
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import ts
from PIL import Image
from ts.context import Context
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.utils.util import get_yaml_config, list_classes_from_module

from pixrelay.errors import StartupError, first_line, quoted
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo
from pixrelay.process.cpus import cpu_count
from pixrelay.process.metrics import record_statistics
from pixrelay.process.user_code import forget_code_in, importing_from
from pixrelay.protocol.handler import PLATFORM
from pixrelay.stores.cache import Cache
from pixrelay_predictor.artifact import Artifact, LoadedModel
from pixrelay_predictor.engines.devices import choose_device
from pixrelay_predictor.formats.torchserve.archive import read_manifest, unpack
from pixrelay_predictor.formats.torchserve.engine import Handle, HandlerEngine
from pixrelay_predictor.spec import ModelSpec, RunOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Handler(Artifact):
    engine: HandlerEngine
    device: str
    facts = Facts(
        inputs=(TensorSpec("BYTES", [-1], name="input-0"),),
        outputs=(TensorSpec("BYTES", [-1], name="output-0"),),
    )

    def compile(self, info: ModelInfo, run: RunOptions) -> LoadedModel:
        context = self.engine.context
        info = replace(
            info,
            max_batch_size=context.system_properties["batch_size"],
            has_custom_io=True,
            platform=PLATFORM,
            versions=(str(context.manifest["model"].get("modelVersion") or "1.0"),),
        )
        return LoadedModel(info, self.engine, self, None, self.device)


def open_archive(spec: ModelSpec) -> Artifact:
    os.environ.setdefault("OMP_NUM_THREADS", str(cpu_count()))
    if find_spec("torch"):  # a handler need not use it
        importlib.import_module("pixrelay_predictor.pytorch.jit").restore_jit()
    device = choose_device(spec.run)
    folder = _folder(spec)
    context = _context(spec.name, folder, device)
    if context.system_properties["gpu_id"] is None:
        device = "cpu"
    # Always use one thread, so that thread-local state from `initialize`, such as no_grad, lasts.
    thread = ThreadPoolExecutor(1, "handler")
    pixel_limit = Image.MAX_IMAGE_PIXELS
    with importing_from(folder), chdir(folder):
        handle = thread.submit(_initialised, folder, context).result()
    if Image.MAX_IMAGE_PIXELS is None:
        Image.MAX_IMAGE_PIXELS = pixel_limit
    if device != "cpu":  # importing BaseHandler turns TF32 on
        importlib.import_module("pixrelay_predictor.engines.cuda_engine").forbid_tf32()
    if spec.is_only_model:
        os.chdir(folder)  # as under TorchServe, where every model has a process of its own
    return _Handler(HandlerEngine(handle, context, thread), device)


def _folder(spec: ModelSpec) -> Path:
    """A repository's version is unpacked into the cache, and deleted when it is unloaded."""
    if (path := Path(spec.location)).is_dir():
        return Path(os.path.normpath(path))  # A link through /proc/PID/root can't be resolved.
    if spec.joins_other_models and spec.run.cache_dir:
        cache = Cache(spec.run.cache_dir, spec.run.cache_limit)
        target = spec.held.enter_context(cache.scratch(path.stat().st_size))
        spec.held.callback(forget_code_in, target)
        return unpack(path, target)
    target = Path(tempfile.mkdtemp(prefix="pixrelay-archive-"))
    # Unlike atexit, this also runs in the child process that `pixrelay serve` forks.
    Finalize(None, shutil.rmtree, (target, True), exitpriority=0)
    return unpack(path, target)


def _context(name: str, folder: Path, device: str) -> Any:
    manifest = read_manifest(folder)
    file = manifest["model"].get("configFile")
    config = (get_yaml_config(folder / file) if file else None) or {}
    batch_size = config.get("batchSize", 1) if isinstance(config, dict) else config
    if type(batch_size) is not int or batch_size < 1:
        raise StartupError(f"{file}: expected a batchSize from 1, got {quoted(batch_size)}")
    on_cpu = device == "cpu" or str(config.get("deviceType")).lower() == "cpu"
    return Context(
        name,
        str(folder),
        manifest,
        batch_size,
        None if on_cpu else int(device.partition(":")[2]),
        ts.__version__,
        limit_max_image_pixels=True,
        metrics=_Metrics(name),
        model_yaml_config=config,
    )


class _Metrics(MetricsCacheYamlImpl):  # type: ignore[misc]
    """TorchServe's own, with values that go to /metrics instead of a log that Java reads."""

    def __init__(self, model: str) -> None:
        super().__init__(str(Path(ts.__file__).with_name("configs") / "metrics.yaml"))
        self.model_name = model
        self.request_ids = "load"
        self.initialize_cache()

    def add_metric_to_cache(self, *args: Any, **kwargs: Any) -> Any:
        metric = super().add_metric_to_cache(*args, **kwargs)
        metric.emit_metrics = lambda _request, value, _dimensions: record_statistics(
            self.model_name, {metric.metric_name: value}
        )
        return metric


def _initialised(folder: Path, context: Any) -> Handle:
    # ts's own loader hides a handler's failed import behind a search among the built-in ones.
    model = context.manifest["model"]
    file, _, function = model["handler"].partition(":")
    try:
        module = _import_handler(file.rpartition("/")[2].removesuffix(".py"))
        if handle := getattr(module, function or "handle", None):
            handle(None, context)
        else:
            handler = _handler_class(module, function or "handle")()
            if hasattr(handler, "initialize"):
                handler.initialize(context)
            handle = handler.handle
        return cast(Handle, handle)
    except StartupError:
        raise
    except (Exception, SystemExit) as error:
        log.debug("the handler raised", exc_info=True)
        places = [
            f"{Path(frame.filename).relative_to(folder)}, line {frame.lineno}: "
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).is_relative_to(folder)
        ]
        message = "".join(places[-1:]) + first_line(error)
        if isinstance(error, ImportError) and (wanted := model.get("requirementsFile")):
            message += f"; install what the archive's {wanted} lists, which pixrelay never does"
        raise StartupError(message) from error


def _import_handler(name: str) -> ModuleType:
    for module, probe in ((name, name.partition(".")[0]), (f"ts.torch_handler.{name}",) * 2):
        if probe and find_spec(probe):
            return importlib.import_module(module)
    raise StartupError(f"the handler {quoted(name)} is neither in the archive nor built in")


def _handler_class(module: ModuleType, function: str) -> Any:
    classes = [kind for kind in list_classes_from_module(module) if hasattr(kind, "handle")]
    leaves = [kind for kind in classes if sum(issubclass(other, kind) for other in classes) == 1]
    if len(leaves) != 1:
        raise StartupError(
            f"{module.__name__} must define a function {function}, or one class with a handle "
            f"method; it has {[kind.__name__ for kind in leaves] or 'neither'}"
        )
    return leaves[0]
