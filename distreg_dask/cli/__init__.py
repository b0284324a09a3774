"""The ``distreg`` command. Its modules import the rest of the package only when a command runs."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, MissingArgumentError, Parameter, UnusedCliTokensError

from distreg_dask.errors import DistregError, InputError, listing

# Each command's function, and the line that `distreg --help` shows without importing it.
_COMMANDS = {
    "add": ("distreg_dask.cli.data", "Take bags or labels into a study, creating it if need be."),
    "remove": ("distreg_dask.cli.data", "Remove bags from a study."),
    "simulate": ("distreg_dask.cli.data", "Generate bags, as a study or as a table."),
    "fit": ("distreg_dask.cli.models", "Fit a model, doing only what no earlier run has done."),
    "predict": ("distreg_dask.cli.models", "Predict the bags in some files, or a study's own."),
    "evaluate": ("distreg_dask.cli.evaluate", "Cross-validate a fit, beside simple baselines."),
    "advise": ("distreg_dask.cli.advise", "Say whether more bags or more points would help."),
    "report": ("distreg_dask.cli.report", "Write one HTML page about a study and its model."),
    "export": ("distreg_dask.cli.models", "Write a model, or the bags' embeddings, as one file."),
    "status": ("distreg_dask.cli.upkeep", "Show a study's bags, versions, models and disk use."),
    "verify": ("distreg_dask.cli.upkeep", "Check every stored byte against its checksum."),
    "gc": ("distreg_dask.cli.upkeep", "Compact a study, and free what no kept model needs."),
    "pin": ("distreg_dask.cli.upkeep", "Keep one model in service until it is unpinned."),
    "run": ("distreg_flows.command", "Run the Prefect flow: take in files, check, fit, predict."),
    "experiment": ("distreg_dask.cli.experiment", "Reproduce one of the paper's experiments."),
}


def _version() -> str:
    from importlib.metadata import version

    return version("distreg-dask")


app = App(
    name="distreg",
    help=(
        "Learn from bags: examples that are whole samples of points with one label.\n\n"
        "Start with `add`, `fit` and `predict`. Each command has a `--help` of its own."
    ),
    help_format="markdown",
    version=_version,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for _order, (_name, (_module, _line)) in enumerate(_COMMANDS.items()):
    app.command(f"{_module}:{_name}", name=_name, help=_line, sort_key=_order)


def execute(arguments: Sequence[str]) -> int:
    """Run a command line. The status is 0, 2 for bad input or usage, or 1 for a failed run."""
    try:
        return int(app(list(arguments), exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        return _fail(_misuse(error), 2)
    except InputError as error:
        return _fail(str(error), 2)
    except DistregError as error:
        return _fail(str(error), 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, MemoryError) as error:
        cause = str(error) or "Out of memory"
        return _fail(
            f"{cause}. Finished work is kept: mend the cause, and run the command again.", 1
        )
    except KeyboardInterrupt:
        return _fail("Interrupted. Finished work is kept: run the command again to go on.", 130)


def _misuse(error: CycloptsError) -> str:
    command, text = " ".join(["distreg", *(error.command_chain or ())]), str(error)
    if isinstance(error, UnusedCliTokensError):
        text = (
            f"`{command}` has no place for {listing(error.unused_tokens or ())}. To give a flag "
            "several values, repeat the flag."
        )
    elif isinstance(error, MissingArgumentError) and error.argument and not error.keyword:
        text = f"`{command}` needs {error.argument.name}."
    return f"{text} See `{command} --help`."


def _fail(message: str, status: int) -> int:
    from distreg_dask.errors import without_secrets

    print(f"Error: {without_secrets(message)}", file=sys.stderr)
    return status


def main() -> NoReturn:
    """The console script."""
    sys.exit(execute(sys.argv[1:]))
