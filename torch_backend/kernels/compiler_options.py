"""The compiler's options that keep a kernel's bits."""

from contextvars import ContextVar
from functools import cache
from typing import Any

# Asking ptxas twice for its report changes no code. It marks our kernels, and gives them cache entries of their own.
_MARK = "--verbose"
_is_ours = ContextVar("is_ours", default=False)


def _turn_off_slp_for_marked_kernels() -> None:
    """Keep LLVM's SLP vectoriser from our kernels. Triton has no such option, so wrap two of its functions."""
    from triton.backends.nvidia import compiler

    make_llir = compiler.CUDABackend.make_llir
    optimize_module = compiler.llvm.optimize_module

    def make_llir_noting_the_mark(backend: Any, source: Any, metadata: Any, options: Any, capability: int) -> Any:
        token = _is_ours.set(options.ptx_options == _MARK)
        try:
            return make_llir(backend, source, metadata, options, capability)
        finally:
            _is_ours.reset(token)

    def optimize_ours_without_slp(*arguments: Any, **keywords: Any) -> None:
        if _is_ours.get():
            keywords["disable_slp_vectorizer"] = True
        optimize_module(*arguments, **keywords)

    compiler.CUDABackend.make_llir = make_llir_noting_the_mark
    compiler.llvm.optimize_module = optimize_ours_without_slp


@cache
def compiler_options() -> dict[str, Any]:
    """Return the options of every launch.

    Left on, `enable_fp_fusion` turns a*b+c into one FMA wherever the compiler likes. In Triton 3.8, the SLP vectoriser
    can add a chain of fp32 terms in reverse (llvm/llvm-project#203741), as it did the ranks' terms of a collective.
    """
    import triton

    options: dict[str, Any] = {"enable_fp_fusion": False}
    if triton.__version__.startswith("3.8."):
        _turn_off_slp_for_marked_kernels()
        options["ptx_options"] = _MARK
    return options
