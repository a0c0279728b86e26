"""Finds a model's weights among all that a trainer saved, and loads them strictly."""

import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.facts import Facts
from pixrelay.model.overrides import Overrides
from pixrelay.resolver.doubted_levels import with_doubted_levels
from pixrelay_predictor.pytorch.checkpoints import Checkpoint, read_checkpoint
from pixrelay_predictor.spec import ModelSpec, Weights

StateDict = dict[str, Any]

# What DataParallel, torch.compile and their like put into a key.
_WRAPPER = r"(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
_USUAL = re.compile(rf"((state_dict|model_state_dict|model)\.)?({_WRAPPER}|model\.)*")
_AVERAGED = re.compile(r"(^|[._])(ema|swa|averaged?)[._]", re.IGNORECASE)
_WEIGHT = re.compile(r"weight(_v|_orig|\.original1?)?$")  # also normalised or pruned
_LEVELS = re.compile(
    r"(?i)(^|\.)_?((pixel|image|img|input|data|dataset|rgb|norm\w*)_)?(mean|std)s?$"
)


@dataclass(frozen=True)
class Found:
    state: StateDict  # under the model's own keys, where it has them
    versions: dict[str, Any]
    origins: dict[str, str]
    levels: dict[str, list[float]]  # pixel means and stds that were saved beside the model


def find_weights(checkpoint: Checkpoint, module: torch.nn.Module, weights: Weights) -> Found:
    own, values = module.state_dict(), checkpoint.values
    names = {_plain(f".{key}")[1:]: key for key in own}
    within = f"{weights.key.rstrip('.')}." if weights.key else ""
    best = _best_prefixes(values, own, names, within)
    if not best:
        entries = _listed(_best_prefixes(values, own, names, ""))
        raise StartupError(f"--weights-key: {weights.file} has no {weights.key!r}; try {entries}")
    prefix = _choose(best, weights)
    state = {
        key if key in own else names.get(_plain(key), key): value
        for key, value in _under(values, prefix).items()
        if isinstance(value, torch.Tensor) or key in own
    }
    beside = _layers_beside(values, prefix, best)
    if not weights.key:
        _refuse_a_lost_head(state, own, beside, prefix, weights)
    reason = "--weights-key" if weights.key else "what fits the model"
    if others := [other for other in best if other != prefix]:
        reason += f", and so does {_listed(others)}"
    if beside:
        reason += f"; {_listed(key.partition('.')[0] for key in beside)} beside it is left out"
    where = f"{prefix.rstrip('.')} in " if prefix else ""
    origins = {"weights": f"{where}{weights.file.name}", "weights_key": reason}
    versions = {key.rstrip("."): v for key, v in _under(checkpoint.versions, prefix).items()}
    return Found(state, versions, origins, _levels_beside(values, best, names))


def load_weights(module: torch.nn.Module, found: Found) -> None:
    state = OrderedDict(found.state)
    state._metadata = found.versions  # type: ignore[attr-defined]
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        problems = "; ".join(line.strip()[:160] for line in str(error).splitlines()[1:3])
        raise StartupError(
            f"{found.origins['weights']} does not fit the model: {problems.rstrip('.')}. "
            "If its layers were changed for training, build it as it was then, in FILE.py"
        ) from None


def with_weights(module: torch.nn.Module, facts: Facts, spec: ModelSpec) -> Facts:
    """Loads the user's weights, if any, into a module whose shape is settled."""
    if not (weights := spec.weights):
        return facts
    load_weights(module, found := find_weights(read_checkpoint(weights.file), module, weights))
    # A recipe that the module itself states was written for these weights.
    return facts.noting(**found.origins) if facts.recipe else noted(facts, found, spec.overrides)


def noted(facts: Facts, found: Found, overrides: Overrides) -> Facts:
    """Notes which weights were loaded, and flags a saved mean or std that contradicts the recipe.

    We don't adopt those values, since nothing gives their scale, or says who applies them.
    """
    facts, recipe = facts.noting(**found.origins), facts.recipe or Recipe()

    def agrees(key: str, values: list[float]) -> bool:
        own = recipe.std if "std" in key.lower().rpartition(".")[2] else recipe.mean
        return bool(np.allclose(values, own, atol=1e-3))

    if all(agrees(*each) for each in found.levels.items()):
        return facts
    listed = " and ".join(f"{key} {values}" for key, values in found.levels.items())
    problem = (
        f"its weights have {listed} beside them, so its recipe needs those, or else a mean of 0 "
        "and a std of 1 if the model applies them by itself"
    )
    if max(map(max, found.levels.values())) > 1:
        problem += ", and a scale of 1"
    return with_doubted_levels(facts, overrides, problem)


def _levels_beside(
    values: Mapping[str, Any], copies: list[str], names: dict[str, str]
) -> dict[str, list[float]]:
    """Finds pixel means and stds, in a wrapper's buffers or among a trainer's settings."""
    levels = {}
    for key, value in values.items():
        if not _LEVELS.search(key) or any(_plain(key.removeprefix(c)) in names for c in copies):
            continue
        numbers = value.flatten().tolist() if isinstance(value, torch.Tensor) else value
        is_list = isinstance(numbers, list | tuple) and len(numbers) in (1, 3)
        if is_list and all(isinstance(number, int | float) for number in numbers):
            levels[key] = [round(number, 4) for number in numbers]
    return levels


def _plain(key: str) -> str:
    """Without inner wrappers, and with today's names for DenseNet's layers."""
    key = re.sub(rf"(?<=\.){_WRAPPER}", "", key)
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2", key)


def _under(values: Mapping[str, Any], prefix: str) -> StateDict:
    return {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}


def _best_prefixes(
    values: Mapping[str, Any], own: StateDict, names: dict[str, str], within: str
) -> list[str]:
    """The prefixes that match the most of the model's keys. Matching shapes break a tie."""
    keys: Counter[str] = Counter()
    shapes: Counter[str] = Counter()
    tensors = {k: v for k, v in _under(values, within).items() if isinstance(v, torch.Tensor)}
    for key, tensor in tensors.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if name := names.get(_plain(key[start:])):
                keys[key[:start]] += 1
                shape = None if is_lazy(own[name]) else getattr(own[name], "shape", None)
                shapes[key[:start]] += tensor.shape == shape
    if tensors and not keys:  # they may be old names, which the model's library still knows
        usual = Counter(match[0] for key in tensors if (match := _USUAL.match(key)))
        return [within + usual.most_common(1)[0][0]]
    most = max(((keys[prefix], shapes[prefix]) for prefix in keys), default=None)
    return [within + prefix for prefix in keys if (keys[prefix], shapes[prefix]) == most]


def _choose(prefixes: list[str], weights: Weights) -> str:
    """Of several prefixes that fit, picks the usual one, or else the only one that is no EMA."""
    usual = sorted(filter(_USUAL.fullmatch, prefixes), key=_rank)
    trained = [prefix for prefix in prefixes if not _AVERAGED.search(prefix)]
    if len(prefixes) == 1:
        return prefixes[0]
    if weights.key and (exact := f"{weights.key.rstrip('.')}.") in prefixes:
        return exact
    if usual or len(trained) == 1:
        return (usual or trained)[0]
    raise StartupError(
        f"{weights.file} holds several sets of weights that fit: {_listed(prefixes)}; "
        "choose one with --weights-key"
    )


def _rank(prefix: str) -> list[bool]:
    return [not prefix.startswith(f"{key}.") for key in ("state_dict", "model_state_dict", "model")]


def _layers_beside(values: Mapping[str, Any], prefix: str, copies: list[str]) -> StateDict:
    """The tensors of the modules that held the model, such as a LightningModule."""
    return {
        _apart_from(prefix, key): value
        for key, value in values.items()
        if isinstance(value, torch.Tensor)
        and not key.startswith((*copies, "optimizer"))
        and (_WEIGHT.search(key) or key.endswith(("mean", "std", "temperature")))
    }


def _apart_from(prefix: str, key: str) -> str:
    """The key without the leading components that it shares with the prefix."""
    while not key.startswith(prefix):
        prefix = re.sub(r"[^.]*\.$", "", prefix, count=1)
    return key.removeprefix(prefix)


def _refuse_a_lost_head(
    state: StateDict, own: StateDict, beside: StateDict, prefix: str, weights: Weights
) -> None:
    """Refuses a checkpoint with a head or a temperature outside the model that we would load.

    Without that layer, we would serve features or uncalibrated values as if they were scores.
    """
    layers = [state[key] for key in own if key.endswith("weight") and key in state]
    fitting = [shape for last in layers[-1:] for shape in ((len(last),), (len(last), 1, 1))]
    for key, tensor in beside.items():
        if key.endswith("temperature") or (_WEIGHT.search(key) and tensor.shape[1:] in fitting):
            raise StartupError(
                f"{weights.file} has the model under {_listed([prefix])}, and beside it {key}, "
                "which seems to take its output; build the whole network in FILE.py, or leave that "
                f"layer out with --weights-key {prefix.rstrip('.')}"
            )


def _listed(prefixes: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(prefix.rstrip(".") or "the top level" for prefix in prefixes))
