"""The command that labels files and folders."""

import io
import re
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pixrelay.cli.calling import format_option, progress_bar, server_options, tile_options
from pixrelay.cli.files import is_writable
from pixrelay.cli.records import Csv, Jsonl, Record, Table, printable
from pixrelay.errors import StartupError
from pixrelay.process.optional import require

if TYPE_CHECKING:
    from pixrelay.cli.sources import Shard


def _shard(_context: object, _option: object, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})/([0-9]{1,5})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter("expected I/N, with I from 0 to N - 1")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("paths", metavar="PLACE...", nargs=-1, required=True)
@format_option("jsonl", "csv")
@click.option(
    "--top-k",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="Classes or boxes for each image. Default: 100 boxes; 5 classes in jsonl, else 1.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    metavar="SCORE",
    help="Keep only boxes or classes that score above this. Default: 0.5 for boxes.",
)
@tile_options
@click.option("--normalize/--no-normalize", default=None, help="Scale embeddings to length 1.")
@click.option(
    "--candidate-label",
    "candidate_labels",
    multiple=True,
    metavar="TEXT",
    help="A label for zero-shot classification by a model such as SigLIP; repeatable.",
)
@click.option(
    "--output",
    metavar="DIR/ or FILE.npy",
    help="DIR/, local or in a bucket, gets Parquet files, and a rerun resumes where the last one "
    "stopped. FILE.npy gets the embeddings, and FILE.txt beside it lists their files.",
)
@click.option(
    "--shard",
    default="0/1",
    callback=_shard,
    metavar="I/N",
    help="Take the I-th of N disjoint parts of the files, counting from 0. Shards share one DIR/.",
)
@click.option(
    "--draw",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    metavar="DIR",
    help="Also save each photo here, with its boxes, masks and keypoints.",
)
@server_options
def predict(
    paths: tuple[str, ...],
    form: str,
    top_k: int | None,
    threshold: float | None,
    tile: int | None,
    overlap: float | None,
    normalize: bool | None,
    candidate_labels: tuple[str, ...],
    output: str | None,
    shard: tuple[int, int],
    draw: Path | None,
    concurrency: int,
    **server: Any,
) -> None:
    """Label image files, and folders or buckets of them.

    Folders are read recursively, skipping hidden files. Every file gets one record, in
    order: its answer, or why it has none. The exit status is 1 if any file has no answer. With
    --output DIR/, a bad file is a row too, and the status is 0 once every file has a row.

    \b
      pixrelay predict photo.jpg --top-k 3
      pixrelay predict photos/ --url http://HOST:8080 --format csv > labels.csv
      pixrelay predict photos/ --output vectors.npy
      pixrelay predict s3://photos/ --output s3://results/run/ --shard 0/3
      pixrelay predict photos/ --threshold 0.9 --draw drawn/
    """
    import uvloop

    from pixrelay.cli.sources import Shard
    from pixrelay.stores.places import is_url, open_store

    given = {
        "top_k": top_k,
        "threshold": threshold,
        "tile": tile,
        "overlap": overlap,
        "normalize": normalize,
        "candidate_labels": [*candidate_labels] or None,
    }
    options = {name: value for name, value in given.items() if value is not None}
    if draw and (any(map(is_url, paths)) or (output or "").endswith("/")):
        raise click.UsageError("--draw takes local photos, and no --output DIR/")
    if output and output.endswith("/"):
        require("pyarrow")
        from pixrelay.cli.bulk.run import BulkRun

        bulk = BulkRun(paths, open_store(output), Shard(*shard), options, concurrency, server)
        uvloop.run(bulk.run())
        return
    file = None if output is None else Path(output)
    if file and (file.suffix != ".npy" or not is_writable(file)):
        expected = "expected FILE.npy in a writable folder, or DIR/ with its final slash"
        raise click.BadParameter(expected, param_hint="--output")
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if form == "table" else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    work = _label(paths, Shard(*shard), form, options, file, draw, concurrency, **server)
    sys.exit(0 if uvloop.run(work) else 1)


async def _label(
    paths: Sequence[str],
    shard: "Shard",
    form: str,
    options: dict[str, Any],
    output: Path | None,
    draw: Path | None,
    concurrency: int,
    **server: Any,
) -> bool:
    """Whether every file got an answer."""
    import asyncio

    from pixrelay.cli.drawing import Drawings
    from pixrelay.cli.labelling import Labeller, run_in_order
    from pixrelay.cli.sources import Walk, path_of
    from pixrelay.cli.vectors import Vectors
    from pixrelay.client.api import AsyncClient

    files, outcomes = Walk(paths), Counter[str]()
    vectors, drawings = output and Vectors(output), draw and Drawings(draw, paths)
    version = None
    top_k = options.get("top_k", 5 if form == "jsonl" else 1)
    async with AsyncClient(**server) as client:
        labeller = Labeller(client, concurrency, server["timeout"])
        info = await labeller.connect()
        if info.task != "detection" and "threshold" not in options and not info.is_foreign:
            options = options | {"top_k": top_k}
        # The folders are walked twice, because a list of the names could take any memory.
        widths = Counter(len(printable(path_of(f))) for f in files if shard.has(f))
        if not widths:
            raise StartupError(f"no files in {', '.join(paths)}")
        style = Jsonl() if form == "jsonl" else Csv(top_k) if form == "csv" else Table(max(widths))
        with progress_bar(counts=True) as progress:
            task = progress.add_task("", total=widths.total())

            def write(line: str) -> None:
                if sys.stdout.isatty() and not progress.disable:  # above the bar, not through it
                    progress.console.out(line, highlight=False)
                else:
                    print(line, flush=True)

            async def keep(record: Record) -> None:
                nonlocal version
                if drawings:
                    await asyncio.to_thread(drawings.add, record)
                if vectors:
                    vectors.add(record)
                else:
                    write(style.line(record))
                version = record.version or version
                outcomes["failed" if record.error else "answered"] += 1
                progress.advance(task)

            if style.header and not vectors:
                write(style.header)
            send = partial(labeller.record, options=options)
            stopped = await run_in_order(filter(shard.has, files), send, keep, concurrency)
    if vectors:
        vectors.save(is_partial=bool(stopped))
    if stopped:
        raise stopped.after(outcomes.total(), widths.total())
    if outcomes.total() > 1 or files.hidden:
        by = f" by version {version}" if version and info.traffic else ""
        hidden = f", {files.hidden} hidden and skipped" if files.hidden else ""
        summary = f"{outcomes['answered']} answered{by}, {outcomes['failed']} failed{hidden}"
        click.echo(printable(summary), err=True)
    return not outcomes["failed"]
