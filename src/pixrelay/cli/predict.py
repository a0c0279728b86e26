"""The command that labels files and folders."""

import io
import os
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from pixrelay.cli.calling import format_option, progress_bar, server_options
from pixrelay.cli.records import Csv, Jsonl, Record, Table, printable
from pixrelay.errors import StartupError


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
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
    help="Boxes must score more. Default: 0.5.",
)
@click.option("--normalize/--no-normalize", default=None, help="Give embeddings a length of 1.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE.npy",
    help="Write the embeddings here, and a list of their files to FILE.txt.",
)
@click.option(
    "--draw",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    metavar="DIR",
    help="Also save each photo here, with its boxes or mask.",
)
@server_options
def predict(
    paths: tuple[str, ...],
    form: str,
    top_k: int | None,
    threshold: float | None,
    normalize: bool | None,
    output: Path | None,
    draw: Path | None,
    **server: Any,
) -> None:
    """Label image files, and folders of them.

    Folders are read to any depth, without their hidden files. Every file gets one record, in
    order: its answer, or why it has none. The exit status is 1 if any file has no answer.

    \b
      pixrelay predict photo.jpg --top-k 3
      pixrelay predict photos/ --url http://HOST:8080 --format csv > labels.csv
      pixrelay predict photos/ --output vectors.npy
      pixrelay predict photos/ --threshold 0.9 --draw drawn/
    """
    import asyncio

    if output and not (output.suffix == ".npy" and os.access(f"{output.parent}/", os.W_OK)):
        raise click.BadParameter("expected FILE.npy in a writable folder", param_hint="--output")
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if form == "table" else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    given = {"top_k": top_k, "threshold": threshold, "normalize": normalize}
    options = {name: value for name, value in given.items() if value is not None}
    sys.exit(0 if asyncio.run(_label(paths, form, options, output, draw, **server)) else 1)


async def _label(
    paths: Sequence[str],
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
    from pixrelay.cli.labelling import Labeller, Walk, run_in_order
    from pixrelay.cli.vectors import Vectors
    from pixrelay.client.api import AsyncClient

    files, outcomes = Walk(paths), Counter[str]()
    vectors, drawings = output and Vectors(output), draw and Drawings(draw, paths)
    version = None
    top_k = options.get("top_k", 5 if form == "jsonl" else 1)
    async with AsyncClient(**server) as client:
        labeller = Labeller(client, concurrency, server["timeout"])
        info = await labeller.connect()
        if info.task != "detection":
            options = options | {"top_k": top_k}
        # The folders are walked twice, because a list of the names could take any memory.
        widths = Counter(len(printable(f.path if isinstance(f, Record) else f)) for f in files)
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
            stopped = await run_in_order(files, send, keep, concurrency)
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
