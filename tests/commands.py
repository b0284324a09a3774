"""Running the command line in the test's own process."""

import contextlib
import io
import json
import shlex

from distreg_dask.cli import execute


def attempt(line):
    """Run a command line, and return its status, stdout and stderr."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = execute(shlex.split(line))
    return status, out.getvalue(), err.getvalue()


def distreg(line):
    """Run a command that must succeed, and return its JSON result."""
    status, out, err = attempt(f"{line} --json")
    assert status == 0, err
    return json.loads(out, parse_constant=_refuse)


def refusal(line):
    """Run a command that must be refused as bad input, and return its message."""
    status, _, err = attempt(line)
    assert status == 2, err
    return err


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
