"""Numba's pipeline, arranged so that each loop is optimised and turned into machine code once.

Left alone, Numba optimises every function and generates its machine code. It then copies the
function into each caller, and does both again there. A helper six calls deep is thus compiled seven
times, and only the last result ever runs. Here, only a function that Python calls gets machine
code. The others, including Numba's own versions of NumPy's functions, stay as LLVM's text.
"""

import gc
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.types.misc import unliteral

# These are Numba's names for the modules that let Python, and C, call a function.
_PYTHON_WRAPPER, _C_WRAPPER = "wrapper", "cfunc_wrapper"


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """The LLVM code of one function, which is finished only if Python can call it."""

    _is_called_from_python = False

    def add_ir_module(self, module: Any) -> None:
        if module.name == _C_WRAPPER:
            return
        if module.name == _PYTHON_WRAPPER:
            self._is_called_from_python = True
            # The wrapper only unpacks the arguments. Optimising would copy the function into it.
            for function in module.functions:
                if not function.is_declaration:
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        super().add_ir_module(module)

    @property
    def codegen(self) -> Any:
        """The engine that is told of the function's environment, if it has any code to tell."""
        if self._is_called_from_python:
            return self._codegen
        return SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        if self._is_called_from_python:
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        if self._is_called_from_python:
            super()._finalize_final_module()
        self._finalized = True


class LoopCompiler(Compiler):  # type: ignore[misc]
    """Compiles a function, and all that it calls, into libraries of the kind above."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        """Compile `function`. Numba's lock is held, so no other function sees the change."""
        codegen, was_collecting = self.state.targetctx.codegen(), gc.isenabled()
        usual, codegen._library_class = codegen._library_class, _Library
        gc.disable()  # Compiling makes so many objects that collecting would add a tenth.
        try:
            return super().compile_extra(function)
        finally:
            codegen._library_class = usual
            if was_collecting:
                gc.enable()


class _HelperCompiler(LoopCompiler):
    def define_pipelines(self) -> Any:
        # As an option, this would have Numba compile a second copy of its own functions.
        self.state.flags.no_cpython_wrapper = True
        return super().define_pipelines()


class Helper(CPUDispatcher):  # type: ignore[misc]
    """A function as other compiled functions call it. Python must not call it."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=_HelperCompiler)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Type a call, without compiling a further copy for each constant that is passed."""
        return super().get_call_template(tuple(map(unliteral, arguments)), keywords)


def with_roomy_stack(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that recurses deeply, as Numba's compiler does.

    CPython maps 16 kB for its frames whenever a call outgrows the last such chunk, and unmaps it on
    return. A first fit would do so 100,000 times. This frame claims half a megabyte that it never
    touches, and so gets a chunk with nearly as much again for the calls below it.
    """
    return function(*arguments)


with_roomy_stack.__code__ = with_roomy_stack.__code__.replace(co_stacksize=2**16)
