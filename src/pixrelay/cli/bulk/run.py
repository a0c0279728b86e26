"""One process's share of a bulk run."""

import asyncio
import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import click
from PIL import Image

from pixrelay import errors
from pixrelay.cli.bulk.manifest import NAME, Manifest, Model, local_folders
from pixrelay.cli.bulk.parts import PART_NAME, Parts
from pixrelay.cli.calling import progress_bar
from pixrelay.cli.labelling import SERVER_ERRORS, Labeller, Stopped, run_in_order
from pixrelay.cli.records import Record, is_vector, printable
from pixrelay.cli.sources import File, Shard, Walk, path_of
from pixrelay.client.api import AsyncClient
from pixrelay.errors import StartupError
from pixrelay.process.threads import in_daemon_thread
from pixrelay.protocol.options import CANDIDATE_LABELS
from pixrelay.stores import Place
from pixrelay.stores.places import is_url

_MOST_DEFERRED_IN_A_ROW = 100  # So many failures in a row mean that the store is at fault.


@dataclass
class BulkRun:
    places: Sequence[str]
    output: Place
    shard: Shard
    options: dict[str, Any]
    concurrency: int
    server: dict[str, Any]  # the arguments of `AsyncClient`
    _counts: Counter[str] = field(default_factory=Counter)

    async def run(self) -> None:
        """Returns once every file of the shard has a row. Otherwise it raises."""
        for place in self.places:
            if not (is_url(place) or os.path.lexists(place)):  # noqa: ASYNC240
                raise StartupError(f"there is no file or folder at {place}")
        manifest = await in_daemon_thread(Manifest.read, self.output) or await self._begin()
        manifest.check_run(self.shard.of, self.options, self.places)
        # Name the run's version, since it may have lost its traffic share since the run began.
        async with self._client(self.server["version"] or manifest.model.version) as client:
            labeller = await self._connect(client, manifest)
            parts = Parts(self.output, self.shard, manifest.column)
            await in_daemon_thread(parts.load)
            stopped = await self._label(labeller, parts, manifest)
        counts = self._counts
        if not (stopped or counts["listed"]):
            raise StartupError(f"no files in {', '.join(self.places)}")
        by = f" by version {manifest.model.version}" if manifest.model.version else ""
        summary = f"{counts['answered']} answered{by}, {counts['failed']} failed"
        click.echo(printable(f"{summary}, {counts['skipped']} done before"), err=True)
        if counts["deferred"] and not stopped:
            stopped = Stopped(f"{counts['deferred']} files or folders got no row")
        if stopped:
            raise Stopped(f"{stopped.message}; run the command again to go on", stopped.exit_code)

    def _client(self, version: str | None) -> AsyncClient:
        server: dict[str, Any] = self.server | {"version": version}
        return AsyncClient(**server)

    async def _begin(self) -> Manifest:
        """Sends a test photo first, so that a wrong model or option fails before any row exists."""
        async with self._client(self.server["version"]) as client:
            labeller = Labeller(client, self.concurrency, self.server["timeout"])
            info = await labeller.connect()
            gives_vectors = info.task == "embedding" and CANDIDATE_LABELS not in self.options
            try:
                answer = await labeller.answer(_trial_photo(), self.options)
                gives_vectors = gives_vectors and is_vector(answer)  # A hook may change it.
            except errors.PixrelayError as error:
                takes_other_files = info.has_custom_io or not info.digest
                is_misuse = isinstance(error, errors.BadInputError) and not takes_other_files
                if is_misuse or isinstance(error, (*SERVER_ERRORS, errors.DeadlineError)):
                    raise errors.about_lone_payload(error) from None
            manifest = Manifest(
                model=Model.of(await labeller.pin_current(), labeller.version),
                options=self.options,
                column="embedding" if gives_vectors else "prediction",
                shards=self.shard.of,
                folders=local_folders(self.places),
            )
        return await in_daemon_thread(manifest.write, self.output)

    async def _connect(self, client: AsyncClient, manifest: Manifest) -> Labeller:
        """Refuses any other model than the manifest's."""
        labeller = Labeller(
            client,
            self.concurrency,
            self.server["timeout"],
            read_ahead=self.concurrency,  # This hides the store's latency from the server.
            good_file=_trial_photo(),
        )
        try:
            await labeller.connect()
        except errors.NotFoundError as error:
            manifest.check_model(f"no such model ({printable(str(error))})")
        manifest.check_model(Model.of(await labeller.pin_current(), labeller.version))
        return labeller

    async def _label(self, labeller: Labeller, parts: Parts, manifest: Manifest) -> Stopped | None:
        deferred_in_a_row = 0
        writing = asyncio.create_task(asyncio.sleep(0))

        async def write_part() -> None:
            """Writes in the background, so that the server doesn't idle during the upload."""
            nonlocal writing
            await writing
            writing = asyncio.create_task(asyncio.to_thread(parts.write, parts.take()))

        async def keep(record: Record) -> None:
            nonlocal deferred_in_a_row
            progress.advance(task)
            if not record.is_final:  # Write no row, so that the next run retries the file.
                click.echo(printable(f"{record.path}: {record.error}"), err=True)
                self._counts["deferred"] += 1
                if (deferred_in_a_row := deferred_in_a_row + 1) >= _MOST_DEFERRED_IN_A_ROW:
                    raise StartupError(f"{deferred_in_a_row} files in a row failed: {record.error}")
                return
            deferred_in_a_row = 0
            if manifest.column == "embedding" and not (record.error or is_vector(record.answer)):
                record = Record(record.path, error="the answer is not a vector")
            self._counts["failed" if record.error else "answered"] += 1
            parts.add(replace(record, version=manifest.model.version))
            if parts.is_due:
                await write_part()

        with progress_bar(counts=True) as progress:
            task = progress.add_task("", total=None)
            send = partial(labeller.record, options=self.options)
            stopped = await run_in_order(
                self._files_without_rows(parts), send, keep, self.concurrency
            )
        await write_part()
        await writing
        return stopped

    def _files_without_rows(self, parts: Parts) -> Iterator[File]:
        for file in Walk(self.places, is_sorted=False):
            name = (path := path_of(file)).rpartition("/")[2]
            if name == NAME or PART_NAME.fullmatch(name):  # The output may lie among the photos.
                continue
            self._counts["listed"] += 1
            if not self.shard.has(file):
                continue
            if parts.has(path):
                self._counts["skipped"] += 1
            else:
                yield file


def _trial_photo() -> bytes:
    Image.radial_gradient("L").save(file := io.BytesIO(), "PNG")
    return file.getvalue()
