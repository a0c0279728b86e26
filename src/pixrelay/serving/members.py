"""Finds a pipeline's two models among those that the service has."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from pixrelay.errors import NotFoundError, UnavailableError
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.headers import Headers
from pixrelay.resolver.pipelines import Member, mismatch
from pixrelay.serving.servable import Servable


class Models(NamedTuple):
    """The service's models, as a pipeline sees them. The two functions are a `Registry`'s."""

    describe: Callable[[str, str, Headers], Awaitable[ModelInfo]]
    lease: Callable[[str, str, Headers], Awaitable[AbstractContextManager[Servable]]]
    share_a_hook: bool  # that of --preprocess


async def members_of(
    info: ModelInfo, models: Models, headers: Headers, *, draws: bool = False
) -> tuple[Member, Member]:
    """Raises UnavailableError, with the cause, if the pipeline can't run now.

    Where the pipeline names no version, one is drawn by traffic share if `draws`. Otherwise it is
    the one with the largest share.
    """
    assert info.pipeline

    async def member(key: str, name: str, version: str) -> Member:
        try:
            model = await models.describe(name, version, headers)
            if model.traffic and not version:
                version = model.draw_version() if draws else model.version
                if version != model.version:
                    return await drawn(name, version) or Member(model, model.version)
        except (NotFoundError, UnavailableError) as error:
            raise _cannot_run(info, f"{key}: {error}") from None
        return Member(model, version)

    async def drawn(name: str, version: str) -> Member | None:
        try:
            return Member(await models.describe(name, version, headers), version)
        except NotFoundError:  # a transformer learns only now that the canary has ended
            return None

    detect, then = info.pipeline.members
    detector, second = await member("detect", *detect), await member("then", *then)
    if problem := mismatch(
        info.pipeline, detector.info, second.info, share_a_hook=models.share_a_hook
    ):
        raise _cannot_run(info, problem)
    return detector, second


def _cannot_run(info: ModelInfo, cause: str) -> UnavailableError:
    return UnavailableError(f"the pipeline {info.name} can't run: {cause}")
