"""The ``distreg`` command. Its modules import the rest of the package only when a command runs."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, MissingArgumentError, Parameter, UnusedCliTokensError

from distreg_dask.errors import DistregError, InputError, listing

# For each command: the module of this package that defines a function of that name, and the line
# that `distreg --help` shows without importing the module.
_COMMANDS = {
    "add": ("data", "Add bags or labels to a study, creating the study if need be."),
    "remove": ("data", "Remove bags from a study."),
    "simulate": ("data", "Generate bags, as a study or as a table."),
    "embed": ("models", "Keep the bags' embeddings up to date, with no labels and no model."),
    "fit": ("models", "Fit a model, reusing the work of earlier fits."),
    "predict": ("models", "Predict the bags in some files, or the bags of the study."),
    "explain": ("explain", "Say which points drive the predictions."),
    "evaluate": ("evaluate", "Cross-validate a fit, and compare it with baselines."),
    "advise": ("advise", "Say whether more bags or more points would help."),
    "report": ("report", "Write one HTML page about a study and its model."),
    "export": ("models", "Write a model, or the bags' embeddings, as one file."),
    "status": ("upkeep", "Show a study's bags, versions, models and disk use."),
    "verify": ("upkeep", "Check every stored byte against its checksum."),
    "gc": ("upkeep", "Compact a study, and delete what its kept models do not need."),
    "pin": ("upkeep", "Keep one model in service until it is unpinned."),
    "run": ("run", "Run the Prefect flow: add new files, check, fit and predict."),
    "accept": ("run", "Accept the breaches that the last run found."),
    "reject": ("run", "Withdraw the deliveries that are in breach, or some named ones."),
    "history": ("run", "Show each run: what came in, the scores, the breaches and the model."),
    "experiment": ("experiment", "Reproduce one of the paper's experiments."),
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
    app.command(f"{__name__}.{_module}:{_name}", name=_name, help=_line, sort_key=_order)


def execute(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status.

    The status is 0 for success, 1 for a failed run, 2 for bad input or usage, and 130 after Ctrl-C
    or SIGTERM.
    """
    try:
        return int(app(list(arguments), exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        return _fail(_describe_usage_error(error), 2)
    except InputError as error:
        return _fail(str(error), 2)
    except DistregError as error:
        return _fail(str(error), 1)
    except BrokenPipeError:
        # Python flushes stdout at exit, which would fail again on the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, MemoryError) as error:
        cause = str(error) or "Out of memory"
        return _fail(
            f"{cause}. Finished work is kept: fix the cause, and run the command again.", 1
        )
    except KeyboardInterrupt:
        return _fail("Interrupted. Finished work is kept: run the command again to resume.", 130)


def _describe_usage_error(error: CycloptsError) -> str:
    command, text = " ".join(["distreg", *(error.command_chain or ())]), str(error)
    if isinstance(error, UnusedCliTokensError):
        text = (
            f"`{command}` did not expect {listing(error.unused_tokens or ())}. To give a flag "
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
    """Run the command line of this process and exit. This is the ``distreg`` console script."""
    # By default SIGTERM would skip the clean-up of leases, partial files, workers and servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The libraries' objects are many and never garbage. Searching them again and again as they are
    # imported, and once more at exit, would add about a second to every command.
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 100)
    status = execute(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
