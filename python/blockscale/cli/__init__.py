"""The `blockscale` command."""

import typer

from blockscale.cli._bench import bench
from blockscale.cli._info import info
from blockscale.cli._run import run

app = typer.Typer(
    help="Block-scaled low-precision inference kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(info)
app.command()(bench)
app.command(context_settings={"allow_interspersed_args": False})(run)
