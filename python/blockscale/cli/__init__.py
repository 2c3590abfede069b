"""The `blockscale` command."""

import typer

from blockscale.cli._bench import bench
from blockscale.cli._bench_vllm import bench_vllm
from blockscale.cli._eval import evaluate
from blockscale.cli._info import info
from blockscale.cli._inspect import inspect
from blockscale.cli._quantize import quantize
from blockscale.cli._run import run
from blockscale.cli._shared import CommandWithJson

app = typer.Typer(
    help="Block-scaled low-precision inference kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(info)
app.command()(bench)
app.command(cls=CommandWithJson)(bench_vllm)
app.command(cls=CommandWithJson)(inspect)
app.command(cls=CommandWithJson)(quantize)
app.command("eval", cls=CommandWithJson)(evaluate)
app.command(context_settings={"allow_interspersed_args": False})(run)
