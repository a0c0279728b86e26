"""Joins waiting requests into batches. It knows nothing of protocols.

Lanes (worker threads) pull: a batch forms when a lane is free, so nothing waits on a timer. Rows
are joined only with rows of the same dtypes and shapes, and each caller gets back its own.

Each model has its own queue, and borrows as many lanes as its engine can use while rows wait.
"""

import asyncio
import gc
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep

from pixrelay import errors
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import conform_outputs
from pixrelay.model.info import ModelInfo
from pixrelay.process import malloc, metrics
from pixrelay.process.cpus import cpu_count
from pixrelay.process.threads import in_daemon_thread
from pixrelay.process.watchdog import Watched
from pixrelay.serving.admission import OUTPUT_COPIES
from pixrelay.serving.call import Call
from pixrelay.serving.servable import Runner
from pixrelay.tensors import Tensors, byte_total, joined, row_count, rows_between
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.lanes import Lanes

log = logging.getLogger(__name__)

# After concurrent batches, this many must run one at a time before a batch may take every core.
_SERIAL_BATCHES = 2
_OPEN: dict[str, set["Batcher"]] = {}  # by model, for the queue-length metric
_SHARED_LANES = Lanes(max(16, 4 * cpu_count()))
_CLOSE_WAIT = 1.0  # seconds to wait for an in-flight batch whose callers have gone


@dataclass(slots=True, eq=False)
class _Entry:
    inputs: Tensors
    rows: int
    batch_key: object  # equal for entries that may share a batch
    call: Call
    result: asyncio.Future[Tensors]
    queued: float


class _Closed(Engine):
    lanes = 1

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        raise errors.UnavailableError("the model was unloaded; retry soon")


class Batcher(Runner):
    def __init__(
        self,
        engine: Engine,
        info: ModelInfo,
        max_queue_rows: int,
        lane_warm_up: Callable[[], Iterable[Tensors]] = tuple,
    ) -> None:
        self._lane_warm_up = lane_warm_up
        self._warm_lanes = threading.Semaphore(0)
        self._engine = engine
        self._info = info
        self._log_name = f"the model {info.name}"
        self._max_queue_rows = max_queue_rows
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()  # guards everything below
        self._queue: deque[_Entry] = deque()
        self._queued_rows = 0
        self._held_lanes = 0  # lanes that are borrowed, or that we are waiting for
        self._busy_lanes = 0
        self._running_rows = 0
        self._serial_batches = _SERIAL_BATCHES
        self._label = metrics.model_label(info.name)
        self._batch_metric = metrics.BATCH_ROWS.labels(self._label)
        self._wait_metric = metrics.WAITED.labels(self._label)
        (versions := _OPEN.setdefault(self._label, set())).add(self)
        metrics.QUEUE_ROWS.labels(self._label).set_function(
            lambda: sum(batcher._queued_rows for batcher in versions.copy())
        )
        self._lanes, self._warming = _SHARED_LANES, 0
        if engine.lanes_take_turns:
            self._lanes, self._warming = Lanes(engine.lanes), engine.lanes
            self._lanes.start_all(self._warm_up)

    def wait_until_warm(self) -> None:
        for _ in range(self._warming):
            self._warm_lanes.acquire()

    def check_room(self, rows: int = 1) -> None:
        if not self._has_room(rows):
            raise errors.OverloadedError(
                f"the queue is full, at {self._queued_rows} rows (--max-queue-size); retry soon"
            )

    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        return self._info.max_batch_size or None

    async def run(self, call: Call, inputs: Tensors) -> Tensors:
        if self._info.max_batch_size:
            rows = row_count(inputs) or 1
            key: object = [(array.dtype, array.shape[1:]) for array in inputs.values()]
        else:
            rows, key = 1, object()
        while not self._has_room(rows) and await call.wait_for_room():
            pass
        self.check_room(rows)
        call.parts_admitted += 1
        entry = _Entry(inputs, rows, key, call, self._loop.create_future(), monotonic())
        # Only this thread adds to the queue, so lanes that are idle now stay so.
        if rows == 1 and self._engine.is_instant() and not (self._queue or self._busy_lanes):
            _deliver(self._run([entry], alone=False))
        else:
            self._enqueue(entry)
        try:
            outputs = await entry.result
        except asyncio.CancelledError:
            with self._lock:
                if entry in self._queue:  # a lane may have taken it
                    self._remove(entry)
            raise
        call.ticket.claim(OUTPUT_COPIES * byte_total(outputs))
        return outputs

    async def close(self) -> None:
        """When it returns, the model's memory has gone back to the system."""
        _OPEN[self._label].discard(self)
        await in_daemon_thread(self._free, any(_OPEN.values()))

    def _free(self, others_are_open: bool) -> None:
        # Whatever still refers to this batcher must not keep the weights.
        engine, self._engine = self._engine, _Closed()
        deadline = monotonic() + _CLOSE_WAIT
        while self._held_lanes and monotonic() < deadline:
            sleep(0.002)
        engine.close()
        del engine
        if not (others_are_open and self._lanes is _SHARED_LANES):
            self._lanes.end_idle()
        if "torch" in self._info.platform:  # a module's parts may refer to each other
            gc.collect()
        malloc.trim()

    def _enqueue(self, entry: _Entry) -> None:
        with self._lock:
            self._queue.append(entry)
            self._queued_rows += entry.rows
            if self._held_lanes >= min(self._engine.lanes, self._busy_lanes + len(self._queue)):
                return
            self._held_lanes += 1
        try:
            self._lanes.submit(self._pull)
        except RuntimeError:  # no thread started; if it stayed counted, we'd never ask again
            with self._lock:
                self._held_lanes -= 1
                if self._held_lanes or entry not in self._queue:  # another lane takes it
                    return
                self._remove(entry)
            entry.call.parts_admitted -= 1
            raise errors.OverloadedError("no thread can be started; retry soon") from None

    def _has_room(self, rows: int) -> bool:
        return not self._queued_rows or self._queued_rows + rows <= self._max_queue_rows

    def _remove(self, entry: _Entry) -> None:
        self._queue.remove(entry)
        self._queued_rows -= entry.rows
        self._wait_metric.inc(entry.rows * (monotonic() - entry.queued))

    def _warm_up(self) -> None:
        try:
            for inputs in self._lane_warm_up():
                self._engine.run(inputs, alone=False)
        except BaseException as error:  # a GPU may have room for small batches only
            log.warning("a batch failed in the warm-up: %s", errors.first_line(error))
        finally:
            self._warm_lanes.release()

    def _pull(self) -> None:
        """One lane's turn. It lasts until the queue is empty, or another model needs the lane."""
        while True:
            with self._lock:
                if not self._queue or self._held_lanes > self._engine.lanes:
                    self._held_lanes -= 1
                    return
                batch = self._take()
                overlaps = self._busy_lanes or self._queue
                self._serial_batches = 0 if overlaps else self._serial_batches + 1
                alone = self._serial_batches > _SERIAL_BATCHES
                self._busy_lanes += 1
                self._running_rows += (rows := sum(entry.rows for entry in batch))
            outcomes = self._run(batch, alone)
            with self._lock:  # before replying, or a caller's next request would find us busy
                self._busy_lanes -= 1
                self._running_rows -= rows
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_deliver, outcomes)
            if self._lanes.waiting:
                self._lanes.submit(self._pull)
                return

    def _take(self) -> list[_Entry]:
        """Takes the oldest entry, and compatible ones up to this lane's fair share of the rows.

        The share counts in-flight rows too. Otherwise a free lane would leave half of a group of
        requests waiting for a busy lane.
        """
        shares = 1 if self._engine.lanes_take_turns else self._engine.lanes
        in_hand = self._queued_rows + self._running_rows
        share = min(self._info.max_batch_size, math.ceil(in_hand / shares))
        first, *others = self._queue
        batch, rows = [first], first.rows
        for entry in others:
            if rows >= share:
                break
            if entry.batch_key == first.batch_key and rows + entry.rows <= share:
                batch.append(entry)
                rows += entry.rows
        for entry in batch:
            self._remove(entry)
        return batch

    def _run(
        self, batch: list[_Entry], alone: bool
    ) -> dict[_Entry, Tensors | errors.PixrelayError]:
        start = monotonic()
        outcomes: dict[_Entry, Tensors | errors.PixrelayError] = {
            entry: errors.DeadlineError("the deadline passed while the request was queued")
            for entry in batch
            if entry.result.cancelled() or entry.call.deadline <= start
        }
        if not (batch := [entry for entry in batch if entry not in outcomes]):
            return outcomes
        try:
            outcomes.update(zip(batch, self._infer(batch, alone), strict=True))
        except BaseException as error:  # even SystemExit: the lane must outlive the model's faults
            if len(batch) > 1:  # retry one by one, so that only the bad request fails
                for entry in batch:
                    outcomes |= self._run([entry], alone)
                return outcomes
            outcomes[batch[0]] = _for_caller(error, batch[0], self._info)
        end = monotonic()
        for entry in batch:
            entry.call.stages += ("queue", entry.queued, start), ("infer", start, end)
        return outcomes

    def _infer(self, batch: list[_Entry], alone: bool) -> list[Tensors]:
        rows = sum(entry.rows for entry in batch)
        self._batch_metric.observe(rows)
        with Watched(self._log_name):
            outputs = self._engine.run(joined([entry.inputs for entry in batch]), alone=alone)
        outputs = conform_outputs(outputs, self._info.outputs)
        if not self._info.max_batch_size:
            return [outputs]
        if row_count(outputs) != rows:
            shapes = {name: list(array.shape) for name, array in outputs.items()}
            raise errors.ModelError(
                f"the model must return one row for each of {rows}, and gave {shapes}"
            )
        results, start = [], 0
        for entry in batch:
            results.append(rows_between(outputs, start, start := start + entry.rows))
        return results


def _for_caller(error: BaseException, entry: _Entry, info: ModelInfo) -> errors.PixrelayError:
    if isinstance(error, errors.PixrelayError):
        return error
    call, images = entry.call, next(iter(entry.inputs.values()), None)
    if info.recipe and images is not None and (size := _small_size(images.shape, info.recipe)):
        log.debug("the model raised", exc_info=error, extra={"request_id": call.id})
        return errors.BadInputError(
            f"the image is too thin or too small for the model, which can't take {size} pixels"
        )
    log.error("the model raised", exc_info=error, extra={"request_id": call.id})
    return errors.ModelError(f"the model raised {errors.redact(errors.first_line(error))}")


def _small_size(shape: tuple[int, ...], recipe: Recipe) -> str | None:
    """The photo's size, if its shorter side is below that of the trials at load time.

    No model states the smallest input that its strides and kernels allow, so we find out only when
    it fails.
    """
    if not recipe.varies or len(shape) < 3:
        return None
    height, width = recipe.sides_in(shape)
    is_small = min(height, width) < min(recipe.sides_in(recipe.sample_shape))
    return f"{width} x {height}" if is_small else None


def _deliver(outcomes: dict[_Entry, Tensors | errors.PixrelayError]) -> None:
    for entry, outcome in outcomes.items():
        if entry.result.done():
            continue
        if isinstance(outcome, errors.PixrelayError):
            entry.result.set_exception(outcome)
        else:
            entry.result.set_result(outcome)
