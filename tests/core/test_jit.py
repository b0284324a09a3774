"""The cache of compiled code, tested in fresh processes on a copy of part of the package."""

import ast
import gc
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec, resolve_name
from pathlib import Path

import numba
import numpy as np
import pytest

import distreg_dask
from distreg_dask.core.compiler import with_roomy_stack
from distreg_dask.core.jit import compiled, find_dependencies

PACKAGE = Path(distreg_dask.__file__).parent

# `probe.caller` reaches the real `fast_exp` and its constant only through another module.
MIDDLE = """
from distreg_dask.core.jit import inlined
from distreg_dask.core.simd import exponential

@inlined
def middle(x):
    return exponential.fast_exp(x)
"""
PROBE = """
from distreg_dask.core.jit import compiled
from distreg_dask.middle import (
    middle,
)

@compiled
def caller(x):
    return middle(x)
"""
REPORT = """
import json
from distreg_dask.probe import caller
value = caller(-1.0)
print(json.dumps([round(value, 4), bool(caller.stats.cache_hits)]))
"""
COMPILED, CACHED = False, True


@pytest.fixture
def package(tmp_path):
    copy = tmp_path / "checkout" / "distreg_dask"
    (copy / "core/simd").mkdir(parents=True)
    for folder in (".", "core", "core/simd"):
        shutil.copy(PACKAGE / folder / "__init__.py", copy / folder)
    for name in ("errors.py", "core/jit.py", "core/compiler.py", "core/simd/exponential.py"):
        shutil.copy(PACKAGE / name, copy / name)
    (copy / "middle.py").write_text(MIDDLE)
    (copy / "probe.py").write_text(PROBE)
    return copy


def run(package, code=REPORT, **variables):
    """Run `code` on the copy. By default, return the probe's value and whether it was cached."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("NUMBA_", "XDG_", "PYTHONPATH"))
    }
    environment |= {"HOME": str(package.parents[1] / "home"), **variables}
    command = [sys.executable, "-B", "-W", "error", "-c", code]
    done = subprocess.run(
        command, cwd=package.parent, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def block_folders(package):
    """Put a file where each ``__pycache__`` would go. Unlike chmod, this also stops root."""
    for file in list(package.rglob("__init__.py")):
        (file.parent / "__pycache__").touch()


def test_an_edit_in_another_file_is_compiled_again(package):
    exponential = package / "core/simd/exponential.py"
    assert run(package) == [0.3679, COMPILED]
    edit(exponential, "* odd) * power", "* odd) * power * 2")
    assert run(package) == [0.7358, COMPILED]
    edit(exponential, "UNDERFLOW = -690.0", "UNDERFLOW = -0.5")
    assert run(package) == [0, COMPILED]
    assert run(package) == [0, CACHED]
    suffixes = sorted(file.suffix for file in package.glob("__pycache__/probe.*"))
    assert suffixes == [".nbc", ".nbi", ".nbl"]


def test_unchanged_sources_load_from_the_cache_even_in_another_checkout(package, tmp_path):
    assert run(package) == [0.3679, COMPILED]
    edit(package / "errors.py", "class RunError", "class Unrelated")
    assert run(package) == [0.3679, CACHED]
    # `copyfile` gives every file a new modification time.
    other = shutil.copytree(package, tmp_path / "other/distreg_dask", copy_function=shutil.copyfile)
    assert run(other) == [0.3679, CACHED]


def test_renaming_the_class_of_an_argument_does_not_break_the_cache(package):
    (package / "pair.py").write_text(
        "from typing import NamedTuple\nclass Old(NamedTuple):\n    x: float\nPair = Old\n"
    )
    edit(package / "probe.py", "middle(x)", "middle(x.x)\nfrom distreg_dask.pair import Pair")
    code = REPORT.replace("import caller", "import Pair, caller").replace("-1.0", "Pair(-1.0)")
    assert run(package, code) == [0.3679, COMPILED]
    edit(package / "pair.py", "Old", "New")
    assert run(package, code) == [0.3679, COMPILED]


def test_an_unwritable_installation_is_cached_in_the_home_folder(package, tmp_path):
    block_folders(package)
    assert [run(package), run(package)] == [[0.3679, COMPILED], [0.3679, CACHED]]
    assert list((tmp_path / "home").rglob("probe.*.nbi"))


def test_with_no_writable_folder_each_process_compiles(package, tmp_path):
    block_folders(package)
    (tmp_path / "home").touch()
    assert run(package) == [0.3679, COMPILED]
    assert not list(tmp_path.rglob("*.nb[ic]"))
    chosen = {"NUMBA_CACHE_DIR": str(tmp_path / "chosen")}
    assert [run(package, **chosen)[1], run(package, **chosen)[1]] == [COMPILED, CACHED]


def test_a_failure_to_save_is_not_an_error(package):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); value ="
    assert run(package, REPORT.replace("value =", full_disk)) == [0.3679, COMPILED]
    assert not list(package.rglob("*.nb[ic]"))


def test_of_two_processes_that_start_together_only_one_compiles(package):
    # Each waits until the other is ready, so both ask before either could have saved any code.
    meet = """
import os, pathlib, time
pathlib.Path(f"{os.getpid()}.ready").touch()
while len(list(pathlib.Path().glob("*.ready"))) < 2:
    time.sleep(0.001)
value ="""
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(run, [package] * 2, [REPORT.replace("value =", meet)] * 2)
    assert sorted(results) == [[0.3679, COMPILED], [0.3679, CACHED]]


def test_a_lock_that_is_never_released_is_given_up(package):
    hold = """
from distreg_dask.core import jit
jit._PATIENCE = 0.05
with caller._cache.locked():
    value ="""
    assert run(package, REPORT.replace("value =", hold)) == [0.3679, COMPILED]


def test_a_helper_gets_no_machine_code_until_python_calls_it():
    @compiled
    def ramp(count):
        if count < 0:
            raise ValueError("negative")
        return np.arange(count)

    @compiled
    def total(count):
        return ramp(count)[-1] + ramp(3)[-1]

    ramp._cache.disable(), total._cache.disable()
    assert total(5) == 4 + 2
    with pytest.raises(ValueError, match="negative"):
        total(-1)
    [helper] = ramp._helper.overloads.values()  # The constant 3 has no copy of its own.
    assert not helper.library.get_pointer_to_function(helper.fndesc.mangled_name)
    assert ramp(2).tolist() == [0, 1]

    # The process is left as it was, and the user's own code may use the same parts of NumPy.
    assert gc.isenabled()
    assert numba.cfunc("int64(int64)")(lambda count: np.arange(count)[-1]).ctypes(5) == 4


def imported_files(file):
    """The package's modules that a file imports, according to Python's parser and finder."""
    parent = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), parent)
            names.add(module)
            if module.startswith("distreg_dask") and find_spec(module).submodule_search_locations:
                names |= {f"{module}.{alias.name}" for alias in node.names}
    specs = [find_spec(name) for name in names if name.startswith("distreg_dask")]
    return {Path(spec.origin) for spec in specs if spec}


def test_the_stamp_covers_every_import_of_every_compiled_module():
    files = [file for file in PACKAGE.rglob("*.py") if "\n@compiled" in file.read_text()]
    assert files
    for file in files:
        dependencies = find_dependencies(file)
        assert file in dependencies
        for dependency in dependencies:
            assert imported_files(dependency) <= dependencies


def test_no_module_uses_numbas_own_cache():
    files = [file for file in PACKAGE.rglob("*.py") if "cache=True" in file.read_text()]
    assert set(files) <= {PACKAGE / "core/jit.py"}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts a thread's page faults.")
def test_deep_calls_on_a_roomy_stack_map_no_memory():
    import resource

    def descend(depth):
        return depth and 1 + descend(depth - 1)

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert sum(descend(600) for _ in range(200)) == 120_000
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert with_roomy_stack(page_faults) < 200
