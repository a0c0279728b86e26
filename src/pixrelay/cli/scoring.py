"""Sends a folder of photos to one server or two, and scores the answers."""

import re
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import click

from pixrelay.cli.calling import progress_bar
from pixrelay.cli.labelling import PHOTO_NAME, Labeller, Stopped, run_in_order
from pixrelay.cli.records import Record, printable
from pixrelay.cli.sources import Walk, path_of
from pixrelay.client.api import AsyncClient
from pixrelay.errors import ModelError, StartupError
from pixrelay.evaluation.class_folders import ClassFolders
from pixrelay.evaluation.figures import Accuracy, Figure
from pixrelay.imaging.payload import media_type
from pixrelay.model.info import ModelInfo
from pixrelay.process.optional import require
from pixrelay.tasks import task_of

_ROUTE = re.compile(r"(.+)/v[12]/models/([^/:]+)(?:/versions/([^/:]+))?(?::predict|/infer|/)?")


@dataclass
class Findings:
    models: list[str]
    answered: int = 0
    failed: int = 0
    partial: bool = False
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Side:
    title: str
    labeller: Labeller
    info: ModelInfo


async def score(
    folder: Path, against: str | None, annotations: Path | None, url: str, **server: Any
) -> tuple[Findings, Stopped | None]:
    """The findings, and why they are partial if they are."""
    paths = [*map(path_of, Walk([str(folder)]))]
    if not (photos := [path for path in paths if not _is_other_file(path)]):
        raise StartupError(f"no photos in {folder}")
    async with AsyncExitStack() as stack:
        sides = [await _connect(stack, url, server, photos[0])]
        info = sides[0].info
        run = partial(_run, sides, server["concurrency"])
        if not against:
            accuracy = _accuracy(folder, photos, annotations, paths, info)
            found, stopped = await run(accuracy.photos, accuracy.options, accuracy.add)
            found.figures, found.notes = accuracy.figures(), accuracy.notes + found.notes
            return found, stopped
        sides.append(await _connect(stack, against, server | {"version": None}, photos[0]))
        _check_comparable(info, sides[1].info)
        agreement = task_of(info).agreement(info)
        found, stopped = await run(photos, agreement.options, lambda _, *two: agreement.add(*two))
        found.figures = [agreement.figure()]
        return found, stopped


def _is_other_file(path: str) -> bool:
    """Whether to skip it. An unreadable file, or a broken one with a photo's name, is reported."""
    if PHOTO_NAME.search(path):
        return False
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return not media_type(file.read(256))
    return False


async def _connect(stack: AsyncExitStack, url: str, flags: dict[str, Any], photo: str) -> _Side:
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
    return _Side(f"{info.name}{which} at {url}", labeller, info)


def _accuracy(
    folder: Path, photos: list[str], annotations: Path | None, files: list[str], info: ModelInfo
) -> Accuracy:
    if info.task == "classification" and not annotations:
        return ClassFolders(folder, photos, info)
    if info.task != "detection":
        what = "--annotations is for a detector" if annotations else "give --against"
        raise StartupError(f"{info.name} has the task {info.task}, so {what}")
    found = [annotations] if annotations else [f for f in files if f.lower().endswith(".json")]
    if len(found) != 1:
        raise StartupError(f"{folder} has {len(found)} JSON files; give --annotations or --against")
    coco: Accuracy = require("pixrelay.evaluation.coco").Coco(Path(found[0]), folder, photos, info)
    return coco


def _check_comparable(first: ModelInfo, second: ModelInfo) -> None:
    if first.task != second.task:
        raise StartupError(f"one model has the task {first.task}, and the other {second.task}")
    one, other = set(first.labels or ()), set(second.labels or ())
    if (one or other) and not one & other and first.task not in ("embedding", "raw"):
        raise StartupError("the two models have no label in common; give both the same --labels")


async def _run(
    sides: list[_Side],
    concurrency: int,
    photos: list[str],
    options: dict[str, Any],
    add: Callable[..., None],
) -> tuple[Findings, Stopped | None]:
    """`add` gets each photo with its answer from every side."""
    found = Findings([side.title for side in sides])

    async def send(photo: str) -> list[Record]:
        return [await side.labeller.record(photo, options) for side in sides]

    async def keep(records: list[Record]) -> None:
        photo = records[0].path
        progress.advance(task)
        if error := next((record.error for record in records if record.error), None):
            click.echo(printable(f"{photo}: {error}"), err=True)
            found.failed += 1
            return
        try:
            add(photo, *(record.answer for record in records))
        except (LookupError, TypeError, ValueError):
            raise ModelError(
                f"an answer for {photo} is not that of the task {sides[0].info.task}; "
                "a hook may have changed it"
            ) from None
        found.answered += 1

    with progress_bar(counts=True) as progress:
        task = progress.add_task("", total=len(photos))
        stopped = await run_in_order(photos, send, keep, concurrency)
    if stopped:
        found.partial, stopped = True, stopped.after(found.answered + found.failed, len(photos))
        if not found.answered:
            raise stopped
    if found.failed:
        found.notes.append(f"Left out {found.failed} photos that got no answer.")
    return found, stopped
