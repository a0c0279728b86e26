"""The last step of a load: the engine that will serve is run on a real photo."""

import logging
from dataclasses import replace
from itertools import islice

from pixrelay.errors import ModelError, StartupError
from pixrelay.imaging.geometry import Placement
from pixrelay.model.facts import Observed
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import Reply
from pixrelay.tasks import task_of
from pixrelay_predictor.analysis.photos import can_show_photo, trial_photos, with_photo
from pixrelay_predictor.analysis.probing import Trial, attempt, check_contract
from pixrelay_predictor.artifact import LoadedModel
from pixrelay_predictor.engines.adapters import Renamed
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)


def verified(model: LoadedModel, spec: ModelSpec) -> LoadedModel:
    """Checks the outputs against the contract and the task, and gives them the contract's names."""
    if model.sample is None:
        return model
    info = model.info
    _explain_batching(info.name, model.artifact.facts.observed)
    # A box layout that the user states has had no other check, so it is tried on all three photos.
    photos = islice(trial_photos(spec.trial_photo), None if spec.overrides.box_layout else 1)
    trials = [attempt(model.engine, with_photo(model.sample, p, info.recipe)) for p in photos]
    names = check_contract(info, trials)
    for trial in trials:
        _check_answer(info, trial, names)
    if [*names] == [*trials[0].outputs]:
        return model
    return replace(model, engine=Renamed(model.engine, names))


def _explain_batching(name: str, observed: Observed) -> None:
    if observed.rows_are_alike:
        log.info(
            "%s: requests aren't batched, as its trials got answers that are too alike to prove "
            "that safe; state a trial_photo in --config that it finds something in",
            name,
        )
    elif not observed.batches or observed.max_rows == 1:
        log.info("%s: its rows may not be independent, so requests aren't batched", name)


def _check_answer(info: ModelInfo, trial: Trial, names: dict[str, str]) -> None:
    if not (info.recipe and can_show_photo(trial.inputs, info.recipe)):
        return
    images = next(iter(trial.inputs.values()))
    placement = Placement.of_tensor(*reversed(info.recipe.sides_in(images.shape)))
    placements = dict.fromkeys(range(len(images) if images.ndim == 4 else 1), placement)
    outputs = {name: trial.outputs[own] for name, own in names.items()}
    try:
        task_of(info).check_trial(Reply(info, outputs, placements=placements))
    except ModelError as error:
        raise StartupError(f"on a trial photo, {error}") from None
