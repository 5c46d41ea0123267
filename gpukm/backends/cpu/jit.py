"""How kernels are compiled and cached."""

import hashlib
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache

# Gives integers one type, so that helpers compile once: `int` would keep an int32 or a literal.
as_index: Callable[[Any], int] = np.int64  # type: ignore[assignment]


@cache
def _digest(folder: Path) -> str:
    sources = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]


class _DisposableCache(FunctionCache):
    """A cache whose damaged files are compiled again, and whose failed writes cost only time."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling damaged bytes can raise nearly anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(sig, data)


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Deliver Ctrl-C afterwards. Inside LLVM's callbacks, it would be lost and the code broken."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


def kernel(
    function: Callable[..., Any] | None = None, *, allocates: bool = False, home: str = ""
) -> Any:
    """Compile a serial kernel that releases the GIL. Arithmetic is strict IEEE: no fastmath.

    Unless it `allocates`, a kernel runs without reference counting, which otherwise costs an
    atomic operation for each array passed to a helper. `home` is a file beside its callees, if they
    are not beside the function.
    """
    if function is None:
        return partial(kernel, allocates=allocates, home=home)
    # numba names a cache file after the function and notices edits to its own file only. The
    # digest covers callees, which may live in the same folder or beside this file.
    function.__qualname__ += "_" + _digest(Path(home or function.__code__.co_filename).parent)
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": allocates}
    dispatcher = numba.njit(function, **options)
    with suppress(RuntimeError):  # no cache folder is writable
        dispatcher._cache = _DisposableCache(function)
    # numba calls this attribute for argument types that it has not yet compiled.
    dispatcher._compile_for_args = _defer_interrupts()(dispatcher._compile_for_args)
    return dispatcher


def inline(function: Callable[..., Any]) -> Any:
    """Compile a helper into the kernels that call it. It may take and return vectors."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(function, error_model="numpy", forceinline=True, **options)
