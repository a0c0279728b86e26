"""What the commands that call a server share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pixrelay.settings import PROTOCOLS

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
        show_default=True,
        show_envvar=True,
        help="The server, with its gRPC port for --protocol grpc-v2.",
    ),
    click.option("--model", metavar="NAME", help="The model. Default: the server's only one."),
    click.option(
        "--protocol",
        type=click.Choice(PROTOCOLS, case_sensitive=False),
        default="v2",
        show_default=True,
        help="How to call the server.",
    ),
    click.option(
        "--api-key", envvar="PIXRELAY_API_KEY", show_envvar=True, help="The server's key."
    ),
    click.option(
        "--ca",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="PEM authorities to trust for https.",
    ),
    click.option(
        "--timeout",
        type=SECONDS,
        default=60,
        metavar="SECONDS",
        show_default=True,
        help="Longest wait for an answer.",
    ),
    click.option(
        "--concurrency",
        type=click.IntRange(1, 1024),
        default=8,
        metavar="N",
        show_default=True,
        help="Requests in progress at once.",
    ),
)


def server_options(command: F) -> F:
    """The arguments of `AsyncClient`, and `concurrency`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def format_option(*others: str) -> Callable[[F], F]:
    kind, text = click.Choice(["table", *others], case_sensitive=False), "What stdout gets."
    return click.option(
        "--format", "form", type=kind, default="table", show_default=True, help=text
    )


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
