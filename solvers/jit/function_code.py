"""Compiles the plain functions that kernels call.

Numba's own `register_jitable` optimises each function, and then optimises it again inside each of its
callers. For a kernel of a hundred functions that takes several times as long as optimising them all once, as
is done here. That needs Numba's inner classes, so pyproject.toml caps Numba at the minor version that was
tested.
"""

# mypy: disable-error-code="no-untyped-call, untyped-decorator, attr-defined, misc"

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import register_pass
from numba.core.cpu_options import FastMathOptions
from numba.core.registry import cpu_target
from numba.core.typed_passes import NopythonTypeInference
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin


class _Parts(JITCodeLibrary):
    """It collects the code of all such functions. A kernel takes what it calls, and optimises that."""

    def add_linking_library(self, library: Any) -> None:
        if library is not self:
            library._ensure_finalized()
            self._linking_libraries.append(library)

    def finalize(self) -> None:
        for library in dict.fromkeys(self._linking_libraries):
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        self._linking_libraries, self._shared_module = [], None


@register_pass(mutates_CFG=True, analysis_only=False)
class _TypeInference(NopythonTypeInference):
    """It lets a function return an array whose references are not counted, as a struct's are not."""

    _name = "graphopt_type_inference"

    def run_pass(self, state: Any) -> Any:
        context, state.targetctx = state.targetctx, state.targetctx.subtarget(enable_nrt=True)
        try:
            return super().run_pass(state)
        finally:
            state.targetctx = context


class _Pipeline(compiler.CompilerBase):
    """Numba's usual passes, but for that one."""

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_TypeInference if kind is NopythonTypeInference else kind, name) for kind, name in manager.passes
        ]
        manager.finalize()
        return [manager]


@cache
def _parts() -> _Parts:
    return _Parts(cpu_target.target_context.codegen(), "parts")


@cache
def compiled(function: Callable[..., Any], arguments: tuple[Any, ...], reorders: bool = False) -> Any:
    """Numba's `CompileResult` for these types of the arguments."""
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt, flags.error_model = False, "numpy"
    flags.fastmath = FastMathOptions({"reassoc"} if reorders else False)
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(
        *contexts, function, arguments, None, flags, {}, library=_parts(), pipeline_class=_Pipeline
    )


def emit_call(context: Any, builder: Any, result: Any, values: Any) -> Any:
    """Generate a call of what `compiled` returned."""
    context.add_linking_libs([result.library])
    return context.call_internal(builder, result.fndesc, result.signature, values)


def implement(function: Callable[..., Any], implementation: Callable[..., Any], reorders: bool) -> None:
    """Have kernels run the `implementation` wherever they call the `function`."""

    class Template(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
            return compiled(implementation, tuple(map(types.unliteral, arguments)), reorders).signature

    infer_global(function, types.Function(Template))

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_call(context, builder, compiled(implementation, signature.args, reorders), values)
