"""Times two engines against each other, since CPU feature flags don't predict which is faster."""

import logging
import math
import time
from collections.abc import Sequence

from pixrelay.tensors import Tensors
from pixrelay_predictor.engines import Engine

log = logging.getLogger(__name__)

_MOST_ROUNDS = 5
_ENOUGH_SECONDS = 2
_CLEARLY_SLOWER = 0.9


def speed_up(engine: Engine, over: Engine, batches: Sequence[Tensors]) -> float:
    """Alternates the two engines and takes each batch's best time, to filter out other load."""
    best = {each: [math.inf] * len(batches) for each in (engine, over)}
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    for done in range(_MOST_ROUNDS):
        for index, batch in enumerate(batches):
            for each, times in best.items():
                started = time.perf_counter()
                each.run(batch, alone=False)
                times[index] = min(times[index], time.perf_counter() - started)
        ratio = sum(best[over]) / sum(best[engine])
        # Never stop after the first round, which includes the warm-up for each shape.
        if done and (ratio < _CLEARLY_SLOWER or time.perf_counter() > deadline):
            break
    return ratio


def log_precision_gain(
    name: str, precision: str, engine: Engine, in_fp32: Engine, inputs: Tensors
) -> None:
    """Measured, as lower precision is 40% faster on some CPUs and half as fast on similar ones."""
    if (gain := speed_up(engine, in_fp32, [inputs])) > 1:
        log.info("%s: %s runs at %.2fx the speed of FP32 here", name, precision, gain)
    else:
        slower = "%s: %s is slower here, at %.2fx the speed of FP32; leave --precision out"
        log.warning(slower, name, precision, gain)
