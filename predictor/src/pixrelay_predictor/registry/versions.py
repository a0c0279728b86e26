"""A model's versions, and which of them a request gets."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property

from pixrelay.model.info import ModelInfo
from pixrelay.serving.servable import Servable


@dataclass(eq=False)
class LoadedVersion:
    """One version, loaded and warm. A `with` block leases it."""

    servable: Servable
    held: AsyncExitStack = field(default_factory=AsyncExitStack)  # its hooks and its files
    leases: int = 0

    def __enter__(self) -> Servable:
        self.leases += 1
        return self.servable

    def __exit__(self, *_: object) -> None:
        self.leases -= 1

    async def close(self) -> None:
        while self.leases:  # noqa: ASYNC110  a lease ends by its request's deadline
            await asyncio.sleep(0.05)
        async with self.held:
            await self.servable.close()


@dataclass(frozen=True)
class ModelMetadata:
    """What the metadata says of a model, whether or not it is in memory."""

    infos: dict[str, ModelInfo]  # by version
    traffic: dict[str, float] = field(default_factory=dict)  # empty outside a repository

    def __str__(self) -> str:
        total = sum(self.traffic.values())
        shares = (
            f"{v} ({self.traffic.get(v, 0) / total:.0%})" for v in sorted(self.infos, key=int)
        )
        return f"now serving version {', '.join(shares)}"

    @cached_property
    def main(self) -> ModelInfo:
        """Describes the version with the largest share, which metadata lists last."""
        main = max(self.traffic, key=lambda v: (self.traffic[v], int(v)), default=min(self.infos))
        others = sorted(self.infos.keys() - {main}, key=int)
        return replace(self.infos[main], versions=(*others, main), traffic=self.traffic)

    def of(self, version: str) -> ModelInfo:
        self.main.check_version(version)
        return replace(self.infos[version], traffic=self.traffic) if version else self.main

    def choose(self, version: str, fingerprint: str | None) -> str:
        """A caller that sends a fingerprint has already drawn a version from the traffic split."""
        if version:
            self.main.check_version(version)
            return version
        if not fingerprint:
            return self.main.draw_version()
        for each in self.traffic:
            if self.infos[each].accepts(fingerprint):
                return each
        return self.main.version


@dataclass(frozen=True)
class Versions:
    """Immutable. A reload replaces it whole, so that no request sees half of a change."""

    metadata: ModelMetadata
    loaded: dict[str, LoadedVersion]

    def choose(self, version: str, fingerprint: str | None) -> LoadedVersion:
        return self.loaded[self.metadata.choose(version, fingerprint)]
