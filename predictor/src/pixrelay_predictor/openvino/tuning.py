"""What `pixrelay optimize` chose for a folder, and whether this processor can follow it."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pixrelay.errors import StartupError
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, core

log = logging.getLogger(__name__)

Precision = Literal["FP32", "BF16"]


@dataclass(frozen=True)
class Tuning:
    precision: Precision = "FP32"  # of all that is not in INT8
    rows: int | None = None  # the batch size for a one-row graph. None: it is timed at start-up
    needs_vnni: bool = False  # its INT8 weights use all 8 bits, which overflows without VNNI
    processor: str = ""  # the one that it was measured on

    def precision_here(self, name: str) -> Precision:
        """Raises StartupError if the answers would be wrong on this processor."""
        if self.needs_vnni and not has_vnni():
            raise StartupError(
                "its INT8 layers were made for a processor with VNNI, and would overflow on this "
                "one; run pixrelay optimize on the original model again, on this kind of processor"
            )
        if self.precision == "BF16" and not has_bf16():
            log.warning(
                "%s was tuned for BF16, which this processor lacks, so it uses the slower FP32; "
                "run pixrelay optimize again on this kind of processor",
                name,
            )
            return "FP32"
        return self.precision


def processor() -> str:
    return str(core().get_property("CPU", "FULL_DEVICE_NAME")).strip()


def has_bf16() -> bool:
    # OpenVINO lists BF16 even if ONEDNN_MAX_CPU_ISA forbids it. Every CPU with BF16 also has VNNI.
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES") and has_vnni()


@cache
def has_vnni() -> bool:
    """Whether INT8's products are summed exactly. Before VNNI, x86 adds each pair in 16 bits.

    OpenVINO doesn't say which it will do, so we give it the largest products and see.
    """
    shape, ends = [1, 64, 4, 4], [ops.constant(np.float32(end)) for end in (0, 255)]
    image = ops.parameter(shape, np.float32)
    levels = ops.convert(ops.constant(np.full((16, 64, 3, 3), 127, np.int8)), np.float32)
    weights = ops.multiply(levels, np.full((16, 1, 1, 1), 1 / 127, np.float32))
    rounded = ops.fake_quantize(image, *ends, *ends, 256)
    graph = ov.Model([ops.convolution(rounded, weights, [1, 1], [0, 0], [0, 0], [1, 1])], [image])
    engine = OpenVinoEngine(graph, ["sums"], "FP32", None, is_lean=True)
    sums = engine.run({"image": np.full(shape, 255, np.float32)}, alone=False)["sums"]
    return bool(np.allclose(sums, 255 * 64 * 9, rtol=1e-3))
