"""What can be checked of the CUDA path with no GPU: torch's `meta` device and a driver stand in."""

import asyncio
import ctypes
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from pixrelay.errors import StartupError
from pixrelay.model.info import ModelInfo
from pixrelay.settings import ModelSettings, PredictorSettings
from pixrelay_predictor import loading
from pixrelay_predictor.batcher import Batcher
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.cuda_engine import CudaEngine, forbid_tf32
from pixrelay_predictor.engines.devices import choose_device
from pixrelay_predictor.engines.onnxruntime_engine import CUDA, has_cuda_provider
from pixrelay_predictor.engines.torch_engine import autocast
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.pytorch.jit import restore_jit
from pixrelay_predictor.registry import create
from tests.predictor.small_models import exported, here, new_call, traced

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


class MakesTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 1, bias=False)

    def forward(self, x):
        x = self.convolution(x) + torch.ones(x.size(0), 4, 1, 1)
        return x.view(x.size(0), -1)


def frozen(folder, module):
    file = traced(folder, module)
    restore_jit().freeze(restore_jit().load(file)).save(file)
    return file


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [exported, traced, frozen])
def test_a_program_moves_whole_and_once(tmp_path, save):
    if save is not exported and torch.__version__ < (2, 10):
        pytest.skip("this torch can't run a traced convolution on the meta device")
    (spec,) = model_specs(ModelSettings(model=(str(save(tmp_path, MakesTensors().eval())),)))
    module = format_of(spec.location).load_module(spec, "meta").module
    before = list(map(id, module.parameters()))
    assert module.to("meta")(torch.empty(2, 3, 32, 32, device="meta")).is_meta
    assert list(map(id, module.parameters())) == before


@pytest.mark.filterwarnings("ignore")
def test_streams_share_no_cache_of_cast_weights():
    with autocast("cuda", "FP16"):
        assert not torch.is_autocast_cache_enabled()


def test_tf32_goes_off_however_it_was_allowed():
    backends = torch.backends
    torch.set_float32_matmul_precision("high")
    backends.cudnn.fp32_precision = backends.cudnn.conv.fp32_precision = "tf32"
    try:
        forbid_tf32()
        assert backends.cuda.matmul.fp32_precision == backends.cudnn.conv.fp32_precision == "ieee"
        assert not (backends.cuda.matmul.allow_tf32 or backends.cudnn.allow_tf32)
    finally:
        torch.set_float32_matmul_precision("highest")


@no_gpu
@pytest.mark.parametrize(("status", "warns"), [(0, True), (803, True), (100, False)])
def test_a_gpu_that_goes_unused_is_reported(monkeypatch, caplog, status, warns):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuInit=lambda _: status))
    assert choose_device(model_specs(ModelSettings())[0].run) == "cpu"
    assert ("there is a GPU, but it can't be used" in caplog.text) == warns


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuInit=lambda _: 0))


def test_a_gpu_that_torch_has_no_kernels_for_is_passed_over(driver, monkeypatch, caplog):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    run = model_specs(ModelSettings())[0].run
    assert choose_device(run) == "cpu"
    assert "can't be used: torch can't compute on it (" in caplog.text
    with pytest.raises(StartupError, match=r"--device cuda: .*no kernel image"):
        choose_device(replace(run, device="cuda"))


def test_an_unloaded_models_weights_are_freed_before_torchs_cache_is_emptied(monkeypatch):
    module = MakesTensors()
    module.cycle, were_freed = [module], []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: were_freed.append(weight() is None))
    engine, weight = CudaEngine(module, "meta"), weakref.ref(module.convolution.weight)
    del module
    engine.close()
    assert were_freed == [True]


@pytest.mark.skipif(has_cuda_provider(), reason="there is a real CUDA provider")
@pytest.mark.parametrize(
    ("providers", "problem"), [([], "install onnxruntime-gpu"), ([CUDA], "does not start")]
)
def test_an_onnx_file_needs_a_cuda_provider_that_works(
    driver, monkeypatch, caplog, tmp_path, providers, problem
):
    text = (
        '<ir_version: 8, opset_import: ["": 17]> g (float[N, 2] x) => (float[N, 2] y) {y = Neg(x)}'
    )
    onnx.save(onnx.parser.parse_model(text), file := tmp_path / "net.onnx")
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: providers)
    settings = ModelSettings(model=(str(file),), cache_dir=tmp_path / "cache")
    assert loading.load(*model_specs(settings)).device == "cpu"
    assert problem in caplog.text
    with pytest.raises(StartupError, match=f"--device cuda: .*{problem}"):
        loading.load(*model_specs(replace(settings, device="cuda")))


def test_a_dead_context_fails_liveness(monkeypatch, caplog):
    def assertion_failed():
        raise RuntimeError("CUDA error: device-side assert triggered")

    stream = SimpleNamespace(query=lambda: True)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    registry = create(PredictorSettings(model=(here("tabular"),)))
    registry._opener.devices.add("cuda:0")
    assert registry.live()
    stream.query = assertion_failed
    assert [registry.live(), registry.live()] == [False, False]
    assert caplog.text.count("cuda:0 has failed") == 1


class OneGpu(Engine):
    lanes, lanes_take_turns = CudaEngine.lanes, CudaEngine.lanes_take_turns

    def __init__(self):
        self.runs, self.is_free = [], threading.Event()

    def run(self, inputs, *, alone):
        self.is_free.wait(30)
        self.runs.append((threading.get_ident(), len(inputs["x"])))
        return inputs


def test_each_lane_warms_up_and_then_takes_whole_batches():
    async def eight_callers():
        row = {"x": np.ones((1, 1), np.float32)}
        batcher = Batcher(engine, ModelInfo("m", max_batch_size=8), 64, lambda: [row])
        calls = asyncio.gather(*(batcher.run(new_call(), row) for _ in range(8)))
        await asyncio.sleep(0)  # they queue while the lanes are busy
        engine.is_free.set()
        await calls
        batcher.wait_until_warm()
        await batcher.close()

    engine = OneGpu()
    asyncio.run(eight_callers())
    assert sorted(rows for _, rows in engine.runs) == [1, 1, 8]
    assert len({thread for thread, rows in engine.runs if rows == 1}) == 2
