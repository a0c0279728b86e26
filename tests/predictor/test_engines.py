import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pixrelay.errors import StartupError
from pixrelay.process.cpus import cpu_count
from pixrelay.settings import ModelSettings
from pixrelay_predictor import loading
from pixrelay_predictor.batcher import Batcher
from pixrelay_predictor.engines.devices import choose_device
from pixrelay_predictor.loading.specs import model_specs
from tests.predictor import small_models
from tests.predictor.small_models import here, load, new_call, run

ROWS = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
EXPECTED = small_models.tabular()(torch.from_numpy(ROWS)).detach().numpy()
both_engines = pytest.mark.parametrize("engine", ["torch", "openvino"])


@both_engines
def test_concurrent_lanes_each_keep_their_own_answer(engine):
    model = load(here("tabular"), engine=engine)
    with ThreadPoolExecutor(model.engine.lanes) as lanes:
        answers = lanes.map(lambda i: run(model, ROWS[i : i + 1], alone=i % 3 == 0), range(64))
    outputs = np.concatenate([answer["output-0"] for answer in answers])
    np.testing.assert_allclose(outputs, EXPECTED, atol=1e-6)


@both_engines
@pytest.mark.parametrize("storage", [bytes, bytearray])
def test_inputs_may_be_unaligned_and_are_never_written(engine, storage):
    model = load(here("in_place"), engine=engine)
    for offset in (0, 1):
        memory = storage(b"\0" * offset + ROWS.tobytes())
        rows = np.frombuffer(memory, np.float32, offset=offset).reshape(ROWS.shape)
        np.testing.assert_array_equal(run(model, rows)["output-0"], ROWS * 2)
        np.testing.assert_array_equal(rows, ROWS)


@both_engines
@pytest.mark.parametrize(("name", "row"), [("tabular", (4,)), ("convnet", (3, 224, 224))])
def test_no_rows_in_gives_no_rows_out(engine, name, row):
    outputs = run(load(here(name), engine=engine), np.empty((0, *row), np.float32))
    assert outputs["output-0"].shape == (0, 3)


def test_torch_gives_a_lone_batch_every_core_and_other_lanes_one():
    model = load(here("counts_threads"), engine="torch")
    seen = []
    for alone in (True, False):
        lane = threading.Thread(target=lambda a=alone: seen.append(run(model, ROWS, alone=a)))
        lane.start()
        lane.join()
    assert [outputs["output-0"][0] for outputs in seen] == [cpu_count(), 1]


def test_a_model_that_breaks_on_channels_last_keeps_its_layout():
    model = load(here("uses_view"), engine="torch")
    assert run(model, np.ones((2, 3, 8, 8), np.float32))["output-0"].shape == (2, 144)


def test_bf16_is_used_only_on_request():
    output = run(load(here("tabular"), engine="torch", precision="BF16"), ROWS)["output-0"]
    assert 1e-4 < np.abs(output.astype(np.float32) - EXPECTED).max() < 0.05


@both_engines
def test_another_precision_is_timed_and_a_loss_is_a_warning(engine, caplog):
    caplog.set_level("INFO", "pixrelay_predictor")
    load(here("convnet"), engine=engine)
    assert "speed of FP32" not in caplog.text
    load(here("convnet"), engine=engine, precision="BF16")
    (line,) = (record for record in caplog.records if "speed of FP32" in record.message)
    gain, is_warning = line.args[-1], line.levelname == "WARNING"
    assert (gain <= 1) == is_warning == ("BF16 is slower" in line.message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "tpu"}, "use auto, cpu, cuda"),
        ({"device": "cuda:99"}, "CUDA devices here"),
        ({"device": "cuda", "engine": "openvino"}, "runs on the CPU"),
    ],
)
def test_a_device_that_cannot_be_used_is_explained(settings, message):
    with pytest.raises(StartupError, match=message):
        choose_device(model_specs(ModelSettings(**settings))[0].run)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("precision", "allowed"), [("FP32", 1e-5), ("FP16", 1e-2), ("BF16", 5e-2)])
def test_cuda_lanes_agree_with_the_cpu(precision, allowed):
    settings = ModelSettings(model=(here("convnet"),), precision=precision)
    model = loading.load(*model_specs(settings))
    assert model.info.platform == "torch"
    images = torch.randn(16, 3, 224, 224) * torch.linspace(0.5, 2, 16).view(16, 1, 1, 1)
    with ThreadPoolExecutor(model.engine.lanes) as lanes:
        answers = lanes.map(lambda image: run(model, image[None].numpy())["output-0"], images)
    expected = small_models.convnet()(images).detach()
    outputs = np.concatenate(list(answers)).astype(np.float32)
    np.testing.assert_allclose(outputs, expected, atol=allowed)


@pytest.mark.parametrize(("engine", "on_the_loop"), [("openvino", True), ("torch", False)])
def test_only_a_light_graph_of_fixed_shape_runs_on_the_event_loop(engine, on_the_loop):
    model, threads = tuned("one_row", engine), []
    run_batch = model.engine.run

    def noting_the_thread(inputs, alone):
        threads.append(threading.current_thread())
        return run_batch(inputs, alone=alone)

    async def through_a_batcher():
        batcher = Batcher(model.engine, model.info, max_queue_rows=1)
        await batcher.run(new_call(), {"input-0": ROWS[:1]})
        await batcher.close()

    model.engine.run = noting_the_thread
    asyncio.run(through_a_batcher())
    assert [thread is threading.current_thread() for thread in threads] == [on_the_loop]


def test_a_graph_of_free_shape_never_runs_on_the_event_loop():
    assert not tuned("tabular", "openvino").engine.is_instant()


def tuned(name, engine):
    model = load(here(name), engine=engine)
    model.start_tuning()
    for thread in threading.enumerate():
        if thread.name == "tune":
            thread.join()
    return model
