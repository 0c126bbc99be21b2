"""Numba functions that are compiled on first use and kept on disk. A fault of that store costs only time."""

import functools
from collections.abc import Callable
from typing import Any

import numba

from deepspeech_tf import private_api
from deepspeech_tf.console import log

OPTIONS: dict[str, Any] = {**private_api.NUMBA_WITHOUT_REFERENCE_COUNTS, "error_model": "numpy"}


@functools.cache
def _warn_of_damage() -> None:
    log.warning("Some stored kernels are damaged, so they are compiled again.")


@functools.cache
def _warn_of_no_room() -> None:
    log.warning(
        "Compiled kernels cannot be stored, so every start compiles them. Set NUMBA_CACHE_DIR to a folder with room."
    )


def compiled(function: Callable[..., Any]) -> Any:
    """It runs without the GIL, and cannot allocate."""
    dispatcher = numba.njit(function, nogil=True, **OPTIONS)
    private_api.cache_numba_function(dispatcher, _warn_of_damage, _warn_of_no_room)
    return dispatcher
