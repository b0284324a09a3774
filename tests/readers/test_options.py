import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions


@pytest.mark.parametrize("container", [list, tuple, iter, dict.fromkeys, np.array, pd.Index])
def test_names_may_come_in_any_iterable_and_repeats_are_dropped(container):
    assert ReadOptions.of(target=container(["b", "a", "b"])).target == ("b", "a")


def test_validation_keeps_the_fields_in_order_and_the_table_of_targets_as_it_is():
    frame = pd.DataFrame({"bag": ["a"], "y": [1]})
    options = ReadOptions.of(skip_rows=0, targets=frame, delimiter="tab", unmatched=None)
    assert list(vars(options)) == [field.name for field in fields(ReadOptions)]
    assert options.targets is frame
    assert replace(options, targets=None) == ReadOptions(delimiter="tab", skip_rows=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bag": 3}, "--bag must be a name or a list of names, not 3"),
        ({"ignore": ["a", 3]}, r"--ignore must be a name or a list of names, not \['a', 3\]"),
        ({"no_header": "yes"}, "--no-header must be a valid boolean, not 'yes'"),
        ({"skip_rows": -1}, "--skip-rows must be greater than or equal to 0, not -1"),
        ({"bag_from": "row"}, "--bag-from is 'row'. Choose 'file', 'folder' or 'path'"),
        ({"delimiter": "::"}, "--delimiter is '::'. Give one character"),
        ({"encoding": "latin-99"}, "--encoding is 'latin-99'. Give a name"),
        ({"bag": "id", "bag_from": "file"}, "--bag and --bag-from both"),
    ],
)
def test_a_bad_option_is_refused_with_its_flag_and_value(options, message):
    with pytest.raises(InputError, match=f"^{message}"):
        ReadOptions.of(**options)


def test_every_option_has_a_line_of_help():
    assert all(f"{name} : " in ReadOptions.__doc__ for name in ReadOptions.__annotations__)


def test_options_load_without_the_heavy_libraries():
    code = (
        "import sys; from distreg_dask.readers import ReadOptions; ReadOptions(); "
        "print({'numba', 'pyarrow', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
