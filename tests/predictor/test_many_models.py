"""Models share threads and memory, and give both back."""

import asyncio
import gc
import math
import os
import threading
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from pixrelay.errors import OverloadedError
from pixrelay.model.info import ModelInfo
from pixrelay.process import malloc, shared_state
from pixrelay.process.cpus import cpu_count
from pixrelay.serving import account
from pixrelay.serving.admission import Admission, Ticket
from pixrelay.serving.call import Call
from pixrelay.settings import MIB, ModelSettings, ServerSettings
from pixrelay_predictor import batcher
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.lanes import Lanes
from pixrelay_predictor.loading import describe, load
from pixrelay_predictor.loading.memory import Footprint, estimate, of_full_engine
from pixrelay_predictor.loading.model_memory import ModelMemory, TooLargeError
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.loading.subprocess import children_limited_to, in_subprocess
from pixrelay_predictor.registry.load_admission import LoadAdmission
from tests.support.ballast import write_heavy

WEIGHTS = 20  # MiB
GREEN = {"input-0": np.broadcast_to(np.float32([0, 9, 0])[:, None, None], (1, 3, 8, 8))}
several_cores = pytest.mark.skipif(cpu_count() == 1, reason="on one core, every engine is lean")


def spec_of(folder):
    return replace(*model_specs(ModelSettings(model=(str(folder),))), is_only_model=False)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    malloc.configure()  # as a service does, or a thread's arena would keep freed weights
    return spec_of(write_heavy(tmp_path_factory.mktemp("heavy") / "model", WEIGHTS))


def new_call():
    return Call("v2", {}, 60, Ticket(Admission(ServerSettings())))


def resident():
    settle()
    gc.collect()
    malloc.trim()
    return malloc.resident()


def threads():
    return len(os.listdir("/proc/self/task"))  # noqa: PTH208


def settle():
    for thread in threading.enumerate():
        if thread.name == "tune":
            thread.join()


def sees_green(model, alone=False):
    return model.engine.run(GREEN, alone=alone)["output-0"].argmax() == 1


def room_for(mib):
    """Models get 7/8 of a limit, less 1/16 of it or 64 MiB for requests, and 4.5 MiB for gRPC."""
    shared_state.this_process.idle_rss = used = resident()
    needed = used + (mib + 8) * MIB
    limit = max((needed + 64 * MIB) * 8 / 7, needed * 16 / 13)
    return ModelMemory(ServerSettings(memory_limit=math.ceil(limit), max_body_bytes=MIB))


def loaded(memory, spec, **how):
    with memory.reserved(spec.name, need := estimate(spec)):
        model = memory.load(spec, need, **how)
    settle()
    return model


def test_a_lean_model_takes_what_was_estimated_and_no_thread_and_gives_it_back(spec):
    async def cycle(count):
        batchers = []
        for _ in range(count):
            model = memory.load(spec, need, on_demand=True)
            batchers.append(batcher.Batcher(model.engine, model.info, 8))
            assert (await batchers[-1].run(new_call(), GREEN))["output-0"].argmax() == 1
        del model
        held, running = malloc.resident(), threads()
        for each in batchers:
            await each.close()
        return held, running, malloc.resident()  # with the batchers still in hand

    memory, need = ModelMemory(ServerSettings()), estimate(spec)
    asyncio.run(cycle(1))
    before, idle = resident(), threads()
    held, running, after = asyncio.run(cycle(8))
    assert 0.8 * 8 * WEIGHTS * MIB < held - before < 8 * need.kept
    assert running - idle < 4
    assert after - before < WEIGHTS * MIB


def test_a_reload_is_counted_before_its_first_request(spec):
    before = resident()
    model = loaded(ModelMemory(ServerSettings()), replace(spec, is_reload=True), on_demand=True)
    assert shared_state.this_process.idle_rss - before > 0.8 * WEIGHTS * MIB
    assert sees_green(model)


def test_a_description_is_what_a_load_gives(spec):
    assert describe(spec) == load(spec).info == load(replace(spec, is_reload=True)).info


@several_cores
def test_a_full_engine_gives_way_before_a_model_is_refused(spec):
    memory, before = room_for(7 * WEIGHTS), resident()
    models = [loaded(memory, spec)]
    assert models[0].engine.lanes == cpu_count() or cpu_count() > 6  # each lane is counted
    with pytest.raises(TooLargeError, match=r"needs about 26\.\d MiB of memory, and .* is left"):
        while len(models) < 10:
            models.append(loaded(memory, spec))
    # Not a count: a model may reuse memory that an earlier test left in a thread's arena.
    assert len(models) >= 4 and resident() - before <= (7 * WEIGHTS + 8) * MIB
    assert [model.engine.lanes for model in models] == [1] * len(models)
    assert all(map(sees_green, models))
    assert memory.lacking(estimate(spec)) > 0
    for _ in range(2):
        models.pop().engine.close()
    resident()
    assert memory.lacking(estimate(spec)) == 0


@several_cores
def test_a_full_engine_never_causes_a_refusal(tmp_path, monkeypatch):
    """Not while it is tuned, nor if it frees more than the one copy that can be counted on."""

    def left(_):
        if not models:
            return full.peak
        return full.peak - (lean.kept if models[0].engine.is_lean else full.kept)

    def tune_later(engine, *arguments, real=OpenVinoEngine._tune):
        may_tune.wait(30)
        real(engine, *arguments)

    async def admit(size):
        asyncio.get_running_loop().call_later(0.05, may_tune.set)
        need = Footprint(size, size, size)
        async with AsyncExitStack() as held, admission.admitted("next", need, held, lambda: None):
            pass

    spec, models, may_tune = spec_of(write_heavy(tmp_path / "model", 1)), [], threading.Event()
    full = of_full_engine(lean := estimate(spec))
    monkeypatch.setattr(account, "left_for_models", left)
    monkeypatch.setattr(account, "left_for_loads", left)
    monkeypatch.setattr(OpenVinoEngine, "_tune", tune_later)
    admission = LoadAdmission(
        memory := ModelMemory(ServerSettings(memory_limit=64 << 30)), lambda _: None, None
    )
    models.append(memory.load(spec, lean))
    asyncio.run(admit(lean.kept))
    with pytest.raises(TooLargeError):
        asyncio.run(admit(full.peak))
    assert not models[0].engine.is_lean  # a hopeless model costs it nothing
    asyncio.run(admit(full.peak - lean.kept))
    assert models[0].engine.is_lean and sees_green(models[0])


@several_cores
@pytest.mark.parametrize("is_overwritten", [False, True])
def test_a_busy_model_gets_every_core_unless_its_weights_have_changed(tmp_path, is_overwritten):
    folder = write_heavy(tmp_path / "model", 1)
    model = loaded(ModelMemory(ServerSettings()), spec_of(folder), on_demand=True)
    assert model.engine.lanes == 1
    if is_overwritten:
        with (folder / "model.bin").open("r+b") as file:
            file.seek(MIB // 2)
            file.write(bytes(64))
    assert all(sees_green(model) for _ in range(1001))
    settle()
    assert model.engine.lanes == (1 if is_overwritten else cpu_count())
    assert sees_green(model, alone=True)


def test_a_named_model_is_refused_only_if_it_is_hopeless(spec):
    need, used = estimate(spec), resident()
    ModelMemory(ServerSettings(memory_limit=used + 2 * WEIGHTS * MIB)).check_named("m", need)
    with pytest.raises(TooLargeError, match=r"can't load m: it needs at least .*--memory-limit"):
        ModelMemory(ServerSettings(memory_limit=used + WEIGHTS * MIB // 2)).check_named("m", need)


def test_a_child_that_outgrows_the_limit_is_stopped():
    fill = partial(exec, "import time; kept = b'x' * (600 << 20); time.sleep(60)")
    limit = (resident() + 300 * MIB) * 16 / 15
    with children_limited_to(limit), pytest.raises(TooLargeError, match="was stopped") as caught:
        in_subprocess(fill)
    assert caught.value.reached > 250 * MIB


def test_ever_new_sizes_take_bounded_memory():
    import openvino as ov
    from openvino import opset13 as ops

    node = images = ops.parameter([1, 3, -1, -1], np.float32)
    for before, after in ((3, 8), (8, 16), (16, 24), (24, 32)):
        kernel = np.ones((after, before, 3, 3), np.float32)
        node = ops.convolution(node, kernel, [2, 2], [1, 1], [1, 1], [1, 1])
    engine = OpenVinoEngine(ov.Model([node], [images]), ["y"], "FP32", None, is_lean=True)
    sizes = np.random.default_rng(0).integers(32, 256, (800, 2))
    marks = []
    for half in np.split(sizes, 2):
        for size in half:
            engine.run({"x": np.ones((1, 3, *size), np.float32)}, alone=False)
        marks.append(resident())
    assert marks[1] - marks[0] < 32 * MIB


class Gated(Engine):
    lanes = 2

    def __init__(self, runs):
        self.runs, self.is_free = runs, threading.Event()

    def run(self, inputs, *, alone):
        self.is_free.wait(30)
        self.runs.append(self)
        return inputs


@pytest.mark.parametrize("lanes", [3, 1])
def test_a_slow_model_does_not_starve_a_quick_one(monkeypatch, lanes):
    """The quick one gets a lane of its own, or else the next turn."""

    async def both():
        batchers = [batcher.Batcher(e, ModelInfo("m", max_batch_size=1), 64) for e in (slow, quick)]
        calls = [asyncio.create_task(batchers[n // 9].run(new_call(), GREEN)) for n in range(10)]
        await (calls[-1] if lanes > slow.lanes else asyncio.sleep(0))
        slow.is_free.set()
        await asyncio.gather(*calls)
        for each in batchers:
            await each.close()

    monkeypatch.setattr(batcher, "_SHARED_LANES", shared := Lanes(lanes))
    slow, quick = Gated(runs := []), Gated(runs)
    quick.is_free.set()
    asyncio.run(both())
    shared.end_idle()
    assert len(runs) == 10
    assert runs.index(quick) <= (0 if lanes > slow.lanes else slow.lanes)


def test_a_model_serves_again_after_no_thread_could_be_started(monkeypatch):
    async def scenario():
        model = batcher.Batcher(engine, ModelInfo("m", max_batch_size=1), 64)
        usual = threading.stack_size(1 << 60)  # no machine has the room
        try:
            for _ in range(engine.lanes):
                with pytest.raises(OverloadedError, match="no thread"):
                    await model.run(new_call(), GREEN)
        finally:
            threading.stack_size(usual)
        await asyncio.wait_for(model.run(new_call(), GREEN), 30)
        await model.close()

    monkeypatch.setattr(batcher, "_SHARED_LANES", shared := Lanes(2))
    (engine := Gated(runs := [])).is_free.set()
    asyncio.run(scenario())
    shared.end_idle()
    assert len(runs) == 1


@several_cores
def test_fewer_copies_mean_fewer_lanes(spec):
    conversion = load(spec).artifact.conversion
    engine = OpenVinoEngine(
        conversion.graph, ["output-0"], "FP32", conversion.weights, most_copies=2
    )
    engine.tune(GREEN).join()
    assert engine.lanes == 1
    assert engine.run(GREEN, alone=True)["output-0"].argmax() == 1
