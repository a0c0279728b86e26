"""Sends a folder of photos to one model or two, and scores the answers."""

import mimetypes
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from pixrelay.cli.calling import progress_bar
from pixrelay.cli.labelling import PHOTO_NAME, Stopped, run_in_order
from pixrelay.cli.records import Record, printable
from pixrelay.cli.sides import Side, connect, notes_on
from pixrelay.cli.sources import File, Stored, Walk, path_of
from pixrelay.errors import ModelError, StartupError
from pixrelay.evaluation.accuracy import SIDES, Accuracy, NoLabelsError
from pixrelay.evaluation.agreement import Agreement
from pixrelay.evaluation.class_folders import ClassFolders
from pixrelay.imaging.payload import media_type
from pixrelay.process.optional import require
from pixrelay.stores import StoreError
from pixrelay.stores.places import is_url
from pixrelay.stores.recordings import recorded_name
from pixrelay.tasks import task_of

_MISSHAPEN = LookupError, TypeError, ValueError  # what reading an answer of another form raises


@dataclass(frozen=True)
class Job:
    place: str
    against: str | None
    annotations: Path | None
    options: dict[str, Any]  # the user's, for each request
    label_flags: list[str]  # those that were given, and mean nothing without labels


@dataclass
class Findings:
    models: list[str]
    agreement: Agreement | None = None
    accuracy: Accuracy | None = None
    answered: int = 0  # by every model
    failures: dict[str, list[str | None]] = field(default_factory=dict)  # each model's error
    stopped: Stopped | None = None  # why the findings are partial
    notes: list[str] = field(default_factory=list)


async def score(job: Job, url: str, **server: Any) -> Findings:
    files = [*Walk([job.place])]
    if not (photos := {path_of(f): f for f in files if not _is_other_file(f)}):
        raise StartupError(f"no photos in {job.place}")
    async with AsyncExitStack() as stack:
        sides = await connect(stack, url, job.against, server, next(iter(photos.values())))
        info = sides[0].info
        if job.options and info.task != "detection":
            raise StartupError(f"{info.name} is no detector, so it takes no tiles")
        found = Findings([side.title for side in sides], notes=notes_on(sides))
        if job.against:
            if sides[0].address == sides[1].address and "--max-drop" in job.label_flags:
                raise StartupError(
                    f"--url and --against are both {sides[0].title}; name two versions"
                )
            _check_comparable(*sides)
            found.agreement = task_of(info).agreement(info)
        try:
            found.accuracy = _accuracy(job, [*photos], [*map(path_of, files)], sides)
        except StartupError as error:
            _do_without_labels(job, found, error)
        if found.accuracy and not found.agreement:
            # A folder that can't be listed may hold labelled photos, so it has to fail the run.
            unlisted = {p: f for p, f in photos.items() if isinstance(f, Record) and not f.is_final}
            photos = {path: photos[path] for path in found.accuracy.photos} | unlisted
        await _run(job, sides, server["concurrency"], [*photos.values()], found)
    return found


def _is_other_file(file: File) -> bool:
    """Whether to skip it. An unreadable file, or a broken one with a photo's name, is reported."""
    if PHOTO_NAME.search(path := path_of(file)):
        return False
    if isinstance(file, Stored):
        return _is_other_object(file)
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as opened:
                return not media_type(opened.read(256))
    return False


def _is_other_object(file: Stored) -> bool:
    """A look inside costs a request, so it is only for a suffix that says nothing, such as .db."""
    if not (suffix := Path(file.key).suffix):
        return False
    kind, _ = mimetypes.guess_type(f"file{suffix}")
    if not file.size or (kind and not kind.startswith(("image/", "application/octet-stream"))):
        return True
    with suppress(StoreError):
        return not media_type(file.bucket.get(file.key, range(256)))
    return False


def _accuracy(job: Job, photos: list[str], files: list[str], sides: list[Side]) -> Accuracy:
    name, task = sides[0].info.name, sides[0].info.task
    if job.annotations and task != "detection":
        raise StartupError(f"{name} has the task {task}, and --annotations is for a detector")
    if task == "classification":
        if any(map(recorded_name, photos)):
            raise NoLabelsError(f"{job.place} is a recording, whose folders are no classes")
        return ClassFolders(job.place, photos, [side.info for side in sides])
    if task != "detection":
        raise NoLabelsError(f"{name} has the task {task}, which has no measure of accuracy")
    found = [str(job.annotations)] if job.annotations else [*filter(_is_json, files)]
    if len(found) != 1:
        raise NoLabelsError(f"{job.place} has {len(found)} JSON files, and no --annotations")
    if is_url(found[0]):
        raise NoLabelsError(f"{found[0]} is in a bucket; copy it, and give it as --annotations")
    coco = require("pixrelay.evaluation.coco").Coco
    accuracy: Accuracy = coco(Path(found[0]), job.place, photos, [side.labels for side in sides])
    if is_url(job.place):
        accuracy.notes.append(
            "In a bucket, the photos' sizes aren't checked against the annotations."
        )
    return accuracy


def _is_json(path: str) -> bool:
    return path.lower().endswith(".json")


def _do_without_labels(job: Job, found: Findings, error: Exception) -> None:
    """Agreement needs no labels, so it goes on alone unless a flag asked for more."""
    is_unlabelled = isinstance(error, NoLabelsError)
    if is_unlabelled and job.label_flags:
        raise StartupError(f"{job.label_flags[0]} needs labels, but {error}")
    if is_unlabelled and not job.against:
        raise StartupError(f"{error}; to need no labels, give --against")
    if job.label_flags or not job.against:
        raise error
    found.accuracy = None
    if not is_unlabelled:
        found.notes.append(f"Accuracy was not measured: {error}.")


def _check_comparable(first: Side, second: Side) -> None:
    if (task := first.info.task) != second.info.task:
        raise StartupError(f"one model has the task {task}, and the other {second.info.task}")
    one, other = ({*(s.info.labels or ()), *(s.labels.classifier or ())} for s in (first, second))
    if (one or other) and not one & other and task not in ("embedding", "raw"):
        raise StartupError("the two models have no label in common; give both the same --labels")


def _widest(asked: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The options whose answer holds all that each measure asks for."""
    return {
        name: wider(values)
        for name, wider in (("top_k", max), ("threshold", min))
        if (values := [each[name] for each in asked if name in each])
    }


def _as_asked(answer: Any, agreement: Agreement) -> Any:
    """Leaves out the boxes that only mAP asks for, which could take a likely box's partner."""
    if (threshold := agreement.options.get("threshold")) is None:
        return answer
    return [entry for entry in answer if entry["score"] > threshold]


async def _run(
    job: Job, sides: Sequence[Side], concurrency: int, photos: list[File], found: Findings
) -> None:
    options = _widest([each.options for each in (found.agreement, found.accuracy) if each])
    options |= job.options
    labelled = {*found.accuracy.photos} if found.accuracy else set()

    async def send(photo: File) -> list[Record]:
        return [await side.labeller.record(photo, options) for side in sides]

    def misshapen(photo: str) -> ModelError:
        return ModelError(
            f"an answer for {photo} is not that of the task {sides[0].info.task}; "
            "a hook may have changed it"
        )

    async def keep(records: list[Record]) -> None:
        photo, errors = records[0].path, [record.error for record in records]
        progress.advance(task)
        answers: list[Any] = [[] if record.error else record.answer for record in records]
        if found.agreement and not any(errors):
            try:
                found.agreement.add(*(_as_asked(each, found.agreement) for each in answers))
            except _MISSHAPEN:
                raise misshapen(photo) from None
        # A model that alone refuses a photo must not look better for it.
        if found.accuracy and photo in labelled and not all(errors):
            try:
                found.accuracy.add(photo, answers)
            except _MISSHAPEN:
                _do_without_labels(job, found, misshapen(photo))
        if any(errors):
            found.failures[photo] = errors
            side, error = next((s, e) for s, e in zip(SIDES, errors, strict=False) if e)
            which = "" if all(errors) else f"{side}: "
            click.echo(printable(f"{photo}: {which}{error}"), err=True)
        else:
            found.answered += 1

    with progress_bar(counts=True) as progress:
        task = progress.add_task("", total=len(photos))
        stopped = await run_in_order(photos, send, keep, concurrency)
    if stopped:
        found.stopped = stopped.after(found.answered + len(found.failures), len(photos))
        if not found.answered:
            raise found.stopped
