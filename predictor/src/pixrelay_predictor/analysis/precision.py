"""Compares a model in FP16 or BF16 with the same model in FP32."""

import logging

import numpy as np

from pixrelay.errors import StartupError
from pixrelay.tensors import FLOATS, Tensors, datatype_of
from pixrelay_predictor.engines import Engine

log = logging.getLogger(__name__)

_USUAL_ERROR = 0.1  # of an output's L2 norm; published models stay within a few hundredths


def check_precision(
    name: str, precision: str, engine: Engine, in_fp32: Engine, inputs: Tensors
) -> None:
    """Refuses a model that overflows. Large rounding errors only get a warning."""
    got = engine.run(inputs, alone=True)
    for output, wanted in in_fp32.run(inputs, alone=True).items():
        if datatype_of(wanted) not in FLOATS or got[output].shape != wanted.shape:
            continue
        finite = np.isfinite(wanted)
        exact, rounded = (each[finite].astype(np.float64) for each in (wanted, got[output]))
        if not np.isfinite(rounded).all():
            raise StartupError(f"in {precision}, {output} overflows; leave --precision out")
        if np.linalg.norm(rounded - exact) > _USUAL_ERROR * np.linalg.norm(exact):
            log.warning(
                "%s: in %s, %s is far from FP32's on a trial; compare them with pixrelay evaluate",
                name,
                precision,
                output,
            )
