"""The `pixrelay` command. Its modules import nothing heavy, so that `--help` returns at once."""

import sys
from importlib import import_module
from typing import NoReturn

import click

from pixrelay import __version__
from pixrelay.cli.records import printable
from pixrelay.errors import PixrelayError, StartupError

_COMMAND_MODULES = {
    "serve": "services",
    "transformer": "services",
    "predictor": "services",
    "predict": "predict",
    "optimize": "optimize",
    "bench": "bench",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_MODULES:
            return None
        module = import_module(f"pixrelay.cli.{_COMMAND_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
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


def fail(message: object, status: int = 1) -> NoReturn:
    click.echo(f"pixrelay: {message}", err=True)
    sys.exit(status)


def main() -> NoReturn:
    try:
        sys.exit(pixrelay(prog_name="pixrelay", standalone_mode=False))
    except click.ClickException as error:
        fail(error.format_message(), error.exit_code)
    except StartupError as error:
        fail(error)
    except PixrelayError as error:  # it may hold a server's words
        fail(printable(str(error)))
    except click.Abort:
        sys.exit(130)
