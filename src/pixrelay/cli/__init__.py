"""The `pixrelay` command. Its modules import nothing heavy, so that `--help` returns at once."""

import sys
from typing import NoReturn

import click

from pixrelay import __version__
from pixrelay.cli.bench import bench
from pixrelay.cli.check import check
from pixrelay.cli.evaluate import evaluate
from pixrelay.cli.optimize import optimize
from pixrelay.cli.predict import predict
from pixrelay.cli.records import printable
from pixrelay.cli.services import predictor, serve, transformer
from pixrelay.errors import PixrelayError, StartupError


@click.group(
    commands=[serve, transformer, predictor, check, predict, evaluate, optimize, bench],
    invoke_without_command=True,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
        # KServe's controller passes --http_port.
        "token_normalize_func": lambda token: token.replace("_", "-"),
    },
)
@click.version_option(__version__, prog_name="pixrelay")
@click.pass_context
def pixrelay(context: click.Context) -> None:
    """Serve a PyTorch image model over KServe's REST v1, REST v2 and gRPC v2."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main() -> NoReturn:
    try:
        sys.exit(pixrelay(prog_name="pixrelay", standalone_mode=False))
    except click.ClickException as error:
        click.echo(f"pixrelay: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except StartupError as error:
        sys.exit(f"pixrelay: {error}")
    except PixrelayError as error:  # it may hold a server's words
        sys.exit(f"pixrelay: {printable(str(error))}")
    except click.Abort:
        sys.exit(130)
