"""What the commands that call a server share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pixrelay.settings import FILE, PROTOCOLS, choice

if TYPE_CHECKING:
    from rich.progress import Progress

F = TypeVar("F", bound=Callable[..., Any])

SECONDS = click.FloatRange(0, 86400, min_open=True)

_OPTIONS = (
    click.option(
        "--url",
        default="http://127.0.0.1:8080",
        envvar="PIXRELAY_URL",
        metavar="URL",
        show_envvar=True,
        help="The server's URL. With --protocol grpc-v2, give its gRPC port.",
    ),
    click.option(
        "--model", metavar="NAME", help="The model's name. Default: the server's only model."
    ),
    click.option(
        "--model-version",
        "version",
        metavar="N",
        help="The model's version. Default: the server chooses.",
    ),
    click.option(
        "--protocol", type=choice(*PROTOCOLS), default="v2", help="How to call the server."
    ),
    click.option(
        "--api-key", envvar="PIXRELAY_API_KEY", show_envvar=True, help="The server's API key."
    ),
    click.option("--ca", type=FILE, help="PEM file of CAs to trust for https."),
    click.option(
        "--timeout", type=SECONDS, default=60, metavar="SECONDS", help="Longest wait for a reply."
    ),
    click.option(
        "--concurrency",
        type=click.IntRange(1, 1024),
        default=8,
        metavar="N",
        help="Most requests in flight at once.",
    ),
)


def server_options(command: F) -> F:
    """The arguments of `AsyncClient`, and `concurrency`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def tile_options(command: F) -> F:
    """The arguments `tile` and `overlap`, which are None unless they are given."""
    tile = click.option(
        "--tile",
        type=click.IntRange(0),
        metavar="PIXELS",
        help="Have a detector also look at square tiles of this side. 0 turns tiles off.",
    )
    overlap = click.option(
        "--overlap",
        type=click.FloatRange(0, 1, max_open=True),
        metavar="SHARE",
        help="The share of a tile that the next covers too. Default: 0.2.",
    )
    return tile(overlap(command))


def format_option(*others: str) -> Callable[[F], F]:
    kind = choice("table", *others)
    return click.option("--format", "form", type=kind, default="table", help="Output format.")


def progress_bar(*, counts: bool) -> "Progress":
    """On stderr, and only when that is a terminal."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn() if counts else progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
