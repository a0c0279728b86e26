"""A model's loaded versions, and which of them a request gets."""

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
    made_from: object = None  # in a repository, its files and config, to detect a change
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
class Versions:
    """Immutable. A reload replaces it whole, so that no request sees half of a change."""

    loaded: dict[str, LoadedVersion]
    traffic: dict[str, float] = field(default_factory=dict)  # empty outside a repository

    def __str__(self) -> str:
        total = sum(self.traffic.values())
        shares = (
            f"{v} ({self.traffic.get(v, 0) / total:.0%})" for v in sorted(self.loaded, key=int)
        )
        return f"now serving version {', '.join(shares)}"

    @cached_property
    def _main(self) -> ModelInfo:
        """Describes the version with the largest share, which metadata lists last."""
        main = max(self.traffic, key=lambda v: (self.traffic[v], int(v)), default=min(self.loaded))
        others = sorted(self.loaded.keys() - {main}, key=int)
        info = self.loaded[main].servable.info
        return replace(info, versions=(*others, main), traffic=self.traffic)

    def describe(self, version: str) -> ModelInfo:
        self._main.check_version(version)
        if not version:
            return self._main
        return replace(self.loaded[version].servable.info, traffic=self.traffic)

    def choose(self, version: str, fingerprint: str | None) -> LoadedVersion:
        """A caller that sends a fingerprint has already picked a version by the shares."""
        if version:
            self._main.check_version(version)
            return self.loaded[version]
        if not fingerprint:
            return self.loaded[self._main.draw_version()]
        for each in self.traffic:
            if self.loaded[each].servable.info.fingerprint == fingerprint:
                return self.loaded[each]
        return self.loaded[self._main.version]
