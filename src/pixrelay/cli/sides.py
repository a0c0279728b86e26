"""Finds the one or two models that `evaluate` calls, and keeps each to one version."""

import re
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from pixrelay.cli.labelling import Labeller
from pixrelay.cli.sources import File
from pixrelay.client.api import AsyncClient
from pixrelay.client.connection import Target
from pixrelay.client.pin import Pin
from pixrelay.errors import BadInputError, NotFoundError
from pixrelay.evaluation.accuracy import SIDES, BoxLabels
from pixrelay.model.info import ModelInfo
from pixrelay.resolver.pipelines import kept_classes

_ROUTE = re.compile(r"(.+)/v[12]/models/([^/:]+)(?:/versions/([^/:]+))?(?::predict|/infer|/)?")


@dataclass(frozen=True)
class Side:
    title: str
    labeller: Labeller
    info: ModelInfo
    address: tuple[Target, str, str]  # its server, name and version, however they were written
    names_version: bool
    second: ModelInfo | None  # the model that sees a pipeline's crops

    @property
    def labels(self) -> BoxLabels:
        """What its answers can name."""
        own, pipeline, second = self.info.labels or (), self.info.pipeline, self.second
        classifier = (second.labels or ()) if second and second.task == "classification" else None
        return BoxLabels(own, classifier, kept_classes(pipeline, self.info) if pipeline else ())


async def connect(
    stack: AsyncExitStack, url: str, against: str | None, server: dict[str, Any], photo: File
) -> list[Side]:
    first = await _connect(stack, url, server, photo)
    if not against:
        return [first]
    server = server | {"version": None}
    name = server["model"] or first.address[1]
    try:
        return [first, await _connect(stack, against, server | {"model": name}, photo)]
    except NotFoundError:
        if not (server["model"] or _ROUTE.fullmatch(against)):
            with suppress(NotFoundError, BadInputError):  # Its only model may have another name.
                return [first, await _connect(stack, against, server, photo)]
        raise


def notes_on(sides: Sequence[Side]) -> list[str]:
    """Says where the models may not be those that the user meant."""
    notes = [
        f"{flag} names no version and its traffic is split, so only version {side.info.version} "
        "was measured."
        for flag, side in zip(SIDES, sides, strict=False)
        if not side.names_version and sum(share > 0 for share in side.info.traffic.values()) > 1
    ]
    if len(sides) == 2 and sides[0].address == sides[1].address:
        notes.append("Both URLs reach the same version, so it was compared with itself.")
    elif len(sides) == 2 and _are_copies(sides[0].info, sides[1].info):
        notes.append("The two have the same weights, recipe and labels.")
    if len(sides) == 2 and any(side.second and side.second.task == "embedding" for side in sides):
        notes.append("Only the boxes were compared, and not their vectors.")
    return notes


def _are_copies(first: ModelInfo, second: ModelInfo) -> bool:
    renumbered = replace(second, versions=first.versions)
    return bool(first.digest) and first.fingerprint == renumbered.fingerprint


async def _connect(stack: AsyncExitStack, url: str, flags: dict[str, Any], photo: File) -> Side:
    concurrency = (server := flags.copy()).pop("concurrency")
    if route := _ROUTE.fullmatch(url):
        url, name, version = route.groups()
        server |= {"model": unquote(name), "version": version or server["version"]}
    client = await stack.enter_async_context(AsyncClient(url, **server))
    labeller = Labeller(client, concurrency, server["timeout"])
    await labeller.connect()
    info = await labeller.pin(photo)
    version = server["version"] or (info.traffic and info.version)
    which = f", version {version}," if version else ""
    target = Target.parse(url, None)
    if target.host in ("localhost", "::1"):
        target = replace(target, host="127.0.0.1")
    address = target, server["model"] or info.name, server["version"] or info.version
    second = await _describe(url, server, info.members[1]) if info.members else None
    title = f"{info.name}{which} at {url}"
    return Side(title, labeller, info, address, bool(server["version"]), second)


async def _describe(url: str, server: dict[str, Any], member: str) -> ModelInfo:
    name, _, version = member.partition("/")
    flags: dict[str, Any] = server | {"model": name, "version": version}
    async with AsyncClient(url, **flags) as client:
        return await Pin(client).describe()
