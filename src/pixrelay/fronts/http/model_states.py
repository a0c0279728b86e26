"""One word for each model's state, so that the pages choose among models without loading any."""

from collections import defaultdict
from typing import Literal

from pixrelay.errors import PixrelayError, UnauthenticatedError, UnavailableError
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.repository import LOADING, READY, UNLOADED, Index
from pixrelay.serving.data_plane import DataPlane

State = Literal["ready", "unloaded", "loading", "failed"]


async def model_states(plane: DataPlane, headers: Headers) -> dict[str, State]:
    """The listed models' states, and those of models left unlisted because they failed to load."""
    listed = await plane.registry.names(headers)
    if (index := await plane.registry.index(headers)) is None:
        return {name: await _asked_state(plane, name, headers) for name in listed}
    versions: dict[str, Index] = defaultdict(list)
    for entry in index:
        versions[entry["name"]].append(entry)
    states = {name: _state_of(versions.pop(name, [])) for name in listed}
    return states | {name: "failed" for name in versions if any(map(_has_failed, versions[name]))}


async def _asked_state(plane: DataPlane, name: str, headers: Headers) -> State:
    """Finds the state by asking, for a service that has no repository index."""
    try:
        await plane.model_info(name, "", headers)
    except UnavailableError:
        return "loading"
    except UnauthenticatedError:
        raise
    except PixrelayError:
        return "failed"
    return "ready"


def _state_of(versions: Index) -> State:
    if any(each["state"] == READY for each in versions):
        return "ready"
    if any(each["state"] == LOADING for each in versions):
        return "loading"
    return "failed" if versions and all(map(_has_failed, versions)) else "unloaded"


def _has_failed(version: dict[str, str]) -> bool:
    return version.get("reason", UNLOADED) != UNLOADED
