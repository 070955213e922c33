"""The `algosel` command. Every command module is imported at start, so each defers its heavy imports."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import algosel
from algosel.cli import bench, evaluate, explain, info, profile, sweep, train, tune, warmup
from algosel.cli.output import INTERRUPTED, note
from algosel.errors import AlgoselError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _module in (explain, sweep, train, evaluate, tune, bench, profile, warmup, info):
    app.command(_module.__name__.rpartition(".")[2])(_module.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"algosel {algosel.__version__}")
        raise typer.Exit


@app.callback(
    invoke_without_command=True, epilog="Example: algosel explain --input 8x64x56x56 --weight 64x64x3x3"
)
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Convolution with an open choice of algorithm."""
    if context.invoked_subcommand is None:
        print(context.get_help())


def run(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status. Whatever the user can mend is one line on stderr."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            status = app(arguments, prog_name="algosel", standalone_mode=False)
    except (AlgoselError, OSError) as error:
        note(f"error: {error}")
        return 1
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except Exception as error:
        # Typer's releases share no public base class for usage errors, but all of them have this method.
        if not hasattr(error, "format_message"):
            raise
        note(f"error: {error.format_message()}")
        return 2
    return status if isinstance(status, int) else 0


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a layer's name need not fit the locale
    sys.exit(run())
