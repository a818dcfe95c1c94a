"""`jax.jit`, set up for small networks on a CPU or a GPU."""

import contextlib
import contextvars
import functools
import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

# XLA spreads each operation over the cores, which at these sizes costs more than it saves. See `run_concurrently`.
_CPU_OPTIONS = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_backend_optimization_level": 1,  # runs as fast as the default, and compiles faster
}
# Feeler waits for each result at once, so handing a call to another thread only adds the time to wake that thread.
jax.config.update("jax_cpu_enable_async_dispatch", False)
if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:  # most programs here compile in under JAX's 1 s
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
_is_tracing = contextvars.ContextVar("is_tracing", default=False)
_MEMORY_MAPS_FILE = Path("/proc/self/maps")
MAX_MEMORY_MAPPINGS = 30_000


def has_accelerator() -> bool:
    """Return whether JAX runs on a GPU or a TPU."""
    return jax.default_backend() != "cpu"


def use_float32() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which JAX defaults to 32 bits, even if the program has enabled 64 for its own work."""
    return jax.enable_x64(False) if jax.config.jax_enable_x64 else contextlib.nullcontext()  # type: ignore[attr-defined]


def jit(function: Callable[..., Any], static_count: int = 0) -> Callable[..., Any]:
    """Compile `function`, whose first `static_count` arguments are hashable constants.

    It is inlined when another function that was compiled here calls it.
    """

    @functools.wraps(function)
    def trace_function(*arguments: Any) -> Any:
        # By default a GPU multiplies matrices to three digits, which is too coarse for PPO's ratio and the physics.
        precision = jax.default_matmul_precision("highest") if has_accelerator() else contextlib.nullcontext()
        token = _is_tracing.set(True)
        try:
            with precision:
                return function(*arguments)
        finally:
            _is_tracing.reset(token)

    @functools.cache
    def get_compiled_function() -> Callable[..., Any]:
        return jax.jit(trace_function, static_argnums=range(static_count), compiler_options=_get_compiler_options())

    @functools.wraps(function)
    def call_function(*arguments: Any) -> Any:
        if _is_tracing.get():
            return function(*arguments)
        with use_float32():
            return get_compiled_function()(*arguments)

    return call_function


@functools.cache
def jit_static(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function`, whose first argument is a hashable constant. It can be used as a decorator."""
    return jit(function, 1)


def clear_jit_cache_if_full() -> None:
    """Drop the compiled programs if they are many. Call it between runs.

    JAX keeps them all, and each takes up to thousands of memory mappings. Linux allows a process 65,530 by default,
    and XLA crashes past that, which a study of a few dozen arms would reach.
    """
    if _MEMORY_MAPS_FILE.exists() and _MEMORY_MAPS_FILE.read_bytes().count(b"\n") > MAX_MEMORY_MAPPINGS:
        jax.clear_caches()
        gc.collect()


@functools.cache
def _get_compiler_options() -> dict[str, Any]:
    """XLA renames its options between releases. They only change the speed, so unknown ones are left out."""
    if has_accelerator():
        return {}
    user_flags = os.environ.get("XLA_FLAGS", "")
    options = {name: value for name, value in _CPU_OPTIONS.items() if name not in user_flags}
    if _are_options_supported(options):
        return options
    return {name: value for name, value in options.items() if _are_options_supported({name: value})}


def _are_options_supported(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda x: x, compiler_options=options).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
