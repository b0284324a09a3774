"""The decorators that compile the package's inner loops with Numba, and their cache on disk.

A compiled function contains the helpers, constants and intrinsics that it takes from other
modules, but Numba's own cache notices changes only in the function's file. The cache here is
stamped with the content of every module that the function could have taken them from. Processes
that share the cache take turns, so that one compiles a function and the others load it.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import register_jitable

from distreg_dask.core.compiler import Helper, LoopCompiler, with_roomy_stack

Function = TypeVar("Function", bound=Callable[..., Any])

# These fast-math flags let loops vectorise. The flags that assume finite values are left out, so
# that NaN and infinity can still be detected and reported.
_REORDER = {"reassoc", "contract", "arcp", "nsz"}

# A process waits this many seconds for another that is compiling, which may have been suspended.
_PATIENCE = 60.0

_PACKAGE_FOLDER = Path(__file__).parents[1]
# This finds the package's imports of itself, which are all absolute. Parsing the modules would
# slow every start. A false match, as in a docstring, only adds a file to the stamp.
_IMPORT = re.compile(r"\n *(?:from|import) distreg_dask([\w.]*)(?: import (\([^)]*\)|.*))?")


def compiled(function: Function) -> Function:
    """Compile a function with Numba on first use, and cache the machine code on disk.

    The function releases the GIL, and the compiler may reorder its floating-point arithmetic.
    """
    return _compile_with_cache(function, fastmath=_REORDER, error_model="numpy")


def compiled_strictly(function: Function) -> Function:
    """Compile like `compiled`, but keep the floating-point operations in the order written."""
    return _compile_with_cache(function)


def inlined(function: Function) -> Function:
    """Compile a helper into each of its callers.

    Use this inside inner loops, where a call would update the reference counts of its arrays.
    """
    jit = numba.njit(inline="always", fastmath=_REORDER, error_model="numpy")
    return cast(Function, jit(function))


def compiled_in_loops(function: Function) -> Function:
    """Let compiled functions call a function, which stays plain Python for other callers."""
    return cast(Function, register_jitable(function))


def find_dependencies(file: Path) -> set[Path]:
    """Return a source file and the package's modules that it imports, directly or not."""
    found, pending = {file}, [file]
    while pending:
        new = _read_module(pending.pop())[1] - found
        found |= new
        pending += new
    return found


@cache
def _compute_stamp(file: Path) -> str:
    """Hash the content of a module's dependencies. Their paths and times play no part."""
    digests = sorted(_read_module(dependency)[0] for dependency in find_dependencies(file))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


@cache
def _read_module(file: Path) -> tuple[bytes, frozenset[Path]]:
    """Return the digest of a source file, and the package's modules that it imports directly."""
    source, imported = file.read_bytes(), set()
    for module, names in _IMPORT.findall("\n" + source.decode()):
        path = _PACKAGE_FOLDER.joinpath(*module.split("."))
        imported.add(_find_source(path))
        if path.is_dir():  # The names that are imported from a package may be its modules.
            imported.update(_find_source(path / name) for name in re.findall(r"\w+", names))
    return hashlib.sha256(source).digest(), frozenset(filter(Path.is_file, imported))


def _find_source(path: Path) -> Path:
    """Return the file that would define the package or module at `path`."""
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


class _StampedCacheImpl(CompileResultCacheImpl):  # type: ignore[misc]
    """Puts the stamp in the names of a function's cache files.

    Numba keeps its own stamp inside an index file, which is not enough. It unpickles the index's
    argument types before comparing stamps, and fails if one has since been renamed. It also renews
    the index before the machine code, so that another process may load the old code in between.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.stamp = _compute_stamp(Path(function.__code__.co_filename))
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self.stamp}"


class _StampedCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache of one function, with stamped file names."""

    _impl_class = _StampedCacheImpl

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from compiling the function meanwhile, if the system has locks."""
        with ExitStack() as stack:
            with suppress(ImportError, OSError):
                import fcntl  # Windows has none.

                self._impl.locator.ensure_cache_path()
                file = Path(self.cache_path, f"{self._impl.filename_base}.nbl")
                lock = stack.enter_context(file.open("ab"))
                deadline = time.monotonic() + _PATIENCE
                while time.monotonic() < deadline:
                    with suppress(BlockingIOError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        # Closing would not release it while a forked child has the file open.
                        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
                        break
                    time.sleep(0.02)
            yield

    def save_overload(self, signature: Any, result: Any) -> None:
        """Save machine code if the disk allows it, and delete that of earlier sources."""
        current = self._impl.filename_base  # "<module>.<function>-<line>.<python>.<stamp>"
        function, _, rest = current.rpartition("-")
        python = rest.split(".")[1]
        with suppress(OSError):
            super().save_overload(signature, result)
            for file in Path(self.cache_path).glob(f"{function}-*.{python}.*nb[icl]"):
                if not file.name.startswith(current):
                    file.unlink(missing_ok=True)


class _Loop(CPUDispatcher):  # type: ignore[misc]
    """A compiled function as Python calls it. Other compiled functions get a `Helper` instead."""

    @cached_property
    def _helper(self) -> Helper:
        return Helper(self.py_func, self.targetoptions)

    @property
    def _numba_type_(self) -> Any:
        return self._helper._numba_type_

    def compile(self, signature: Any) -> Any:
        """Load the machine code for a signature, or else compile and save it."""
        is_shared = isinstance(self._cache, _StampedCache)
        with global_compiler_lock, self._cache.locked() if is_shared else nullcontext():
            return with_roomy_stack(super().compile, signature)


def _compile_with_cache(function: Function, **options: Any) -> Function:
    if numba.config.DISABLE_JIT:
        return function
    options |= {"nopython": True, "nogil": True, "no_cfunc_wrapper": True}
    dispatcher = _Loop(function, targetoptions=options, pipeline_class=LoopCompiler)
    # Numba's ``cache=True`` sets this same attribute. Making a cache fails if no folder for it is
    # writable, or if the source cannot be read. Each process then compiles the function itself.
    with suppress(RuntimeError, OSError):
        dispatcher._cache = _StampedCache(function)
    return cast(Function, dispatcher)
