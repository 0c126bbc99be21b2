"""Numba functions that are compiled on first use and kept on disk. A fault of that store costs only time."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache

from deepspeech_tf.console import log

# Without reference counting, which would cost more than the small functions do. So they cannot allocate.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_NOT_KEPT = (
    "Compiled kernels cannot be stored, so every start compiles them. Set NUMBA_CACHE_DIR to a folder with room."
)

_warn_once = functools.cache(log.warning)


class _ForgivingCache(FunctionCache):
    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # a torn pickle can raise anything
            _warn_once("Some stored kernels are damaged, so they are compiled again.")
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except Exception:  # a full disk, or a damaged index that cannot be replaced
            _warn_once(_NOT_KEPT)


def compiled(function: Callable[..., Any]) -> Any:
    """It runs without the GIL."""
    dispatcher: Any = numba.njit(function, nogil=True, **OPTIONS)
    try:
        dispatcher._cache = _ForgivingCache(function)  # what `cache=True` does with Numba's own class
    except RuntimeError:
        _warn_once(_NOT_KEPT)
    return dispatcher
