"""Runs a model to learn its outputs, and whether it is safe to batch.

A "trial" is one run at load time, on noise or on a photo. Its inputs and outputs are kept, so that
other engines can be compared with it. A "row" is one item of a batch, and a "free" size is a
dynamic dimension, written as -1.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from pixrelay.errors import ModelError, StartupError, first_line
from pixrelay.model.contract import TensorSpec, conform_outputs, own_output_names
from pixrelay.model.facts import Facts, Observed
from pixrelay.model.info import ModelInfo
from pixrelay.resolver import resolve_inputs
from pixrelay.tensors import DTYPES, FLOATS, Array, Tensors, datatype_of, joined, rows_between
from pixrelay_predictor.analysis.photos import (
    SAMPLE_PHOTO,
    can_show_photo,
    trial_photos,
    with_photo,
)
from pixrelay_predictor.analysis.ranked_boxes import are_same_boxes
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import FixedRows
from pixrelay_predictor.engines.openvino_engine import gist
from pixrelay_predictor.spec import ModelSpec

Shapes = tuple[tuple[int, ...], ...]

ROUNDING = 1e-4  # of an output's largest value
_FREE_SIZES = (32, 48, 224, 256, 1024, 2048, 16000, 24000)
_MOST_ELEMENTS = 1 << 24
_ESPRESSO_AND_CUP = (967, 968)  # ImageNet's classes for the sample photo


@dataclass(frozen=True)
class Trial:
    inputs: Tensors
    outputs: Tensors


def probe(
    engine: Engine,
    facts: Facts,
    spec: ModelSpec,
    fixed_rows: int | None,
    example: Shapes = (),
    max_rows: int | None = None,
) -> tuple[Facts, list[Trial]]:
    """Returns the facts with what was observed, and the trials. The first has one row, if it can.

    A model exported for `fixed_rows` can serve any number of rows, if that dimension proves to be a
    batch dimension. It is then made free in the model's inputs.
    """

    def observe(engine: Engine, facts: Facts) -> tuple[Observed, list[Trial]]:
        model = resolve_inputs(facts, spec.overrides)
        return _observe(engine, model, spec.trial_photo, example, max_rows)

    if fixed_rows:
        inputs = tuple(replace(each, shape=(-1, *each.shape[1:])) for each in facts.inputs)
        freed = replace(facts, inputs=inputs)
        observed, trials = observe(FixedRows(engine, fixed_rows), freed)
        if observed.batches:
            return replace(freed, observed=observed), trials
    observed, trials = observe(engine, facts)
    return replace(facts, observed=observed), trials


def _observe(
    engine: Engine, model: Facts, photo: Path | None, example: Shapes, max_rows: int | None
) -> tuple[Observed, list[Trial]]:
    has_rows = all(spec.shape[:1] == (-1,) for spec in model.inputs)
    has_free_sizes = any(-1 in spec.shape[has_rows:] for spec in model.inputs)
    trials = _first_trials(engine, model, _candidates(model, has_rows, example), 1 + has_free_sizes)
    noise, recipe = trials[0], model.recipe
    if recipe and can_show_photo(noise.inputs, recipe):
        others = [with_photo(noise.inputs, each, recipe) for each in trial_photos(photo)]
    else:
        others = [sample(model.inputs, shapes_in(noise.inputs), seed) for seed in (5, 6, 7)]
    trials += (singles := [attempt(engine, inputs) for inputs in others])
    batch_trials: list[Trial] = []
    if has_rows and (rows := min(3, max_rows or 3)) > 1:
        with suppress(StartupError):  # it takes one row only; larger requests will get an error
            batches = joined(others[:rows]), among_others(noise.inputs, rows)
            batch_trials = [attempt(engine, inputs) for inputs in batches]
    keeps_rows = bool(batch_trials) and all(map(_has_a_row_each, batch_trials))
    keeps_rows &= all(spec.enforce_shape for spec in model.inputs)
    is_independent = keeps_rows and _rows_are_independent(noise, singles, *batch_trials)
    # Each row of a detector is a photo of its own, so it can always be run row by row.
    splits = is_independent or (keeps_rows and bool(model.box_layout))
    rows_differ = any(rows_vary(trial.outputs) for trial in batch_trials)
    trials += batch_trials if is_independent or not splits else []
    observed = Observed(
        # Only for a simple model do a few trials show that an output's size never varies.
        outputs=_output_specs(trials, certain=is_independent and not has_free_sizes),
        batches=splits,
        max_rows=max_rows if is_independent and rows_differ else 1,
        rows_are_alike=is_independent and not rows_differ,
        recognises_sample=_recognises_sample(engine, noise, model),
    )
    return observed, trials


def _first_trials(
    engine: Engine, model: Facts, candidates: Iterable[Shapes], count: int
) -> list[Trial]:
    """Runs noise in the first `count` shapes that work. Two show which output sizes vary."""
    trials: list[Trial] = []
    refusals: list[StartupError] = []
    for shapes in candidates:
        try:
            trials.append(attempt(engine, sample(model.inputs, shapes, seed=len(trials))))
        except StartupError as error:
            refusals.append(error)
        if len(trials) == count:
            break
    if not trials:
        raise refusals[0]
    return trials


def _recognises_sample(engine: Engine, noise: Trial, model: Facts) -> bool:
    name, scores = next(iter(noise.outputs.items()))
    if not (model.has_unknown_levels and scores.size == 1000 and datatype_of(scores) in FLOATS):
        return False
    inputs = with_photo(noise.inputs, SAMPLE_PHOTO.read_bytes(), model.recipe)
    return int(attempt(engine, inputs).outputs[name].argmax()) in _ESPRESSO_AND_CUP


def shapes_in(inputs: Tensors) -> Shapes:
    return tuple(array.shape for array in inputs.values())


def check_contract(info: ModelInfo, trials: Sequence[Trial]) -> dict[str, str]:
    """Checks the trials' outputs against the contract. Maps each served name to the model's."""
    own = list(trials[0].outputs)
    if not {*(names := own_output_names(info.outputs, own)).values()} <= {*own}:
        raise StartupError(f"the contract lists the outputs {[*names]}, but the model gives {own}")
    for trial in trials:
        outputs = {name: trial.outputs[key] for name, key in names.items() if key in trial.outputs}
        try:
            conform_outputs(outputs, info.outputs)
        except ModelError as error:
            raise StartupError(f"in its warm-up, {error}") from None
    return names


def attempt(engine: Engine, inputs: Tensors) -> Trial:
    try:
        outputs = engine.run(inputs, alone=True)
    except Exception as error:
        cause = _cause(error)
        given = ", ".join(f"{k} {datatype_of(v)} {list(v.shape)}" for k, v in inputs.items())
        raise StartupError(
            f"the model fails on {given} ({cause}); if it takes something else, state its "
            "inputs in a file for --config"
        ) from error
    if not outputs:
        raise StartupError("the model returned no tensor")
    return Trial(inputs, outputs)


def _cause(error: Exception) -> str:
    if "TorchScript" in (text := str(error).strip()):  # it puts a traceback first
        return text.splitlines()[-1]
    return gist(error) if text.startswith("Exception from src/") else first_line(error)


def sample(specs: Sequence[TensorSpec], shapes: Shapes, seed: int = 0) -> Tensors:
    """Random inputs that nearly any model accepts: small indices, and negatives only in images."""
    random = np.random.default_rng(seed)

    def values(dtype: str, shape: tuple[int, ...]) -> Array:
        if dtype == "BYTES":
            return np.full(shape, b"0", dtype=object)
        drawn: Array
        if dtype in FLOATS:
            drawn = random.uniform(-2 if len(shape) == 4 else 0.1, 2, shape)
        else:
            drawn = random.integers(0, 256 if dtype == "UINT8" and len(shape) > 2 else 2, shape)
        return np.asarray(drawn).astype(DTYPES[dtype])

    return {spec.name: values(spec.dtype, shape) for spec, shape in zip(specs, shapes, strict=True)}


def among_others(row: Tensors, rows: int) -> Tensors:
    """A batch with `row` as its second row, among noise of varied brightness and contrast."""
    specs = [TensorSpec(datatype_of(array), (), name=name) for name, array in row.items()]
    batch = sample(specs, tuple((rows, *array.shape[1:]) for array in row.values()), seed=rows + 1)
    for spec in specs:
        if spec.dtype in FLOATS:
            shift = batch[spec.name].ndim == 4  # other inputs stay positive
            batch[spec.name][0] = batch[spec.name][0] * 2 + shift
            batch[spec.name][2:] = batch[spec.name][2:] / 2 - shift
        batch[spec.name][1] = row[spec.name][0]
    return batch


def difference(got: Tensors, expected: Tensors, rounding: float = ROUNDING) -> str | None:
    """How `got` departs from `expected` by more than rounding, if it does."""
    if list(got) != list(expected):
        return f"the outputs are {list(got)}, not {list(expected)}"
    for name, wanted in expected.items():
        array, datatype = got[name], datatype_of(wanted)
        if (array.dtype, array.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {array.dtype} {array.shape}, not {wanted.dtype} {wanted.shape}"
        if datatype not in FLOATS:
            if not np.array_equal(array, wanted):
                return f"{name} has other values"
            continue
        array, wanted = array.astype(np.float64), wanted.astype(np.float64)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        allowed = largest * (2e-2 if datatype in ("FP16", "BF16") else rounding)
        if not np.allclose(array, wanted, rtol=0, atol=allowed, equal_nan=True):
            return f"{name} is off by {np.abs(array - wanted).max():.3g}"
    return None


def disagreement(
    engine: Engine,
    trials: Iterable[Trial],
    rounding: float = ROUNDING,
    info: ModelInfo | None = None,
) -> str | None:
    """With the `info` of a detector, its boxes may come in another order."""
    for trial in trials:
        got = engine.run(trial.inputs, alone=False)
        problem = difference(got, trial.outputs, rounding)
        if problem and not (info and are_same_boxes(got, trial.outputs, trial.inputs, info)):
            return f"on {[list(array.shape) for array in trial.inputs.values()]}: {problem}"
    return None


def _candidates(model: Facts, has_rows: bool, example: Shapes) -> Iterator[Shapes]:
    """Input shapes to try, the likeliest first."""

    def filled(size: int, hints: Shapes = ()) -> Shapes:
        shapes = []
        for index, spec in enumerate(model.inputs):
            hint = hints[index] if index < len(hints) else ()
            if len(hint) != len(spec.shape):
                hint = (size,) * len(spec.shape)
            shape = [h if s == -1 else s for s, h in zip(spec.shape, hint, strict=True)]
            shapes.append((1, *shape[1:]) if has_rows else tuple(shape))
        return tuple(shapes)

    hints = [example] if example else []
    if model.recipe:
        hints.append(((1, *model.recipe.sample_shape)[-len(model.inputs[0].shape) :],))
    hinted = [filled(_FREE_SIZES[0], hint) for hint in hints]
    # If a model has only one free size, its first dimension may be a length, not a batch.
    lengths = [
        tuple(tuple(size if s == -1 else s for s in spec.shape) for spec in model.inputs)
        for size in (_FREE_SIZES if has_rows and not model.recipe else ())
    ]
    first, *others = dict.fromkeys([*hinted, *map(filled, _FREE_SIZES), *lengths])
    yield first
    yield from (s for s in others if sum(np.prod(shape) for shape in s) <= _MOST_ELEMENTS)


def rows_vary(outputs: Tensors) -> bool:
    """Whether each row of a batch got a different answer. If not, the trial proves nothing.

    A detector finds nothing in noise, so an export that fills only its first row looks right.
    """
    reals = {name: array for name, array in outputs.items() if datatype_of(array) in FLOATS}
    return all(
        difference({name: one}, {name: other})
        for name, array in (reals or outputs).items()
        for one, other in combinations(np.atleast_1d(array)[:3, None], 2)
    )


def answers_vary(trials: Sequence[Trial]) -> bool:
    """Whether inputs of one shape ever got different outputs."""
    return any(
        shapes_in(one.inputs) == shapes_in(other.inputs) and difference(one.outputs, other.outputs)
        for one, other in combinations(trials, 2)
    )


def _has_a_row_each(batch: Trial) -> bool:
    rows = len(next(iter(batch.inputs.values())))
    return all(array.shape[:1] == (rows,) for array in batch.outputs.values())


def _rows_are_independent(
    noise: Trial, singles: list[Trial], together: Trial, among_noise: Trial
) -> bool:
    """Whether each row of the two batches got the answer that it gets alone."""
    rows = len(next(iter(together.inputs.values())))
    pairs = [(among_noise, 1, noise), *((together, row, singles[row]) for row in range(rows))]
    return not any(
        difference(rows_between(batch.outputs, row, row + 1), alone.outputs)
        for batch, row, alone in pairs
    )


def _output_specs(trials: list[Trial], certain: bool) -> tuple[TensorSpec, ...]:
    if any(list(trial.outputs) != list(trials[0].outputs) for trial in trials):
        return ()  # even the names vary, as with a list of detections for each image
    specs = []
    for name, first in trials[0].outputs.items():
        shapes = [trial.outputs[name].shape for trial in trials]
        shapes = [shape for shape in shapes if len(shape) == max(map(len, shapes))]
        shape = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True)]
        specs.append(TensorSpec(datatype_of(first), shape, name=name, enforce_shape=certain))
    return tuple(specs)
