"""Every use of another library's private API. `setup.cfg` bounds those libraries to the versions that have it.

Each function imports its library late, so importing this module costs nothing.
"""

import contextlib
from collections.abc import Callable
from typing import Any

# Numba. Without reference counting, which would cost more than our small functions do. So they cannot allocate.
NUMBA_WITHOUT_REFERENCE_COUNTS = {"_nrt": False}


def cache_numba_function(dispatcher: Any, on_damage: Callable[[], None], on_no_room: Callable[[], None]) -> None:
    """As `cache=True`, whose own cache ends the program on a torn file or a full disk."""
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    class ForgivingCache(FunctionCache):
        def load_overload(self, signature: Any, context: Any) -> Any:
            """Numba's own first imports all that compiling needs, SciPy too, which takes half a second."""
            rtsys.initialize(context)
            try:
                return self._load_overload(signature, context)
            except Exception:  # a torn pickle can raise anything
                on_damage()
                with contextlib.suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, *arguments: Any) -> None:
            try:
                super().save_overload(*arguments)
            except Exception:  # a full disk, or a damaged index that cannot be replaced
                on_no_room()

    try:
        dispatcher._cache = ForgivingCache(dispatcher.py_func)
    except RuntimeError:  # no folder can be written to
        on_no_room()


def numba_cpu_features() -> list[str]:
    """The instruction sets that Numba compiles for, such as "+avx512f"."""
    from numba.core import codegen, config

    return (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")


def numba_code_generation() -> Any:
    """The helpers that Numba's guide to extensions uses."""
    from numba.core import cgutils

    return cgutils


def saved_model_message() -> Any:
    """The protocol buffer of saved_model.pb."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    return SavedModel()


def memmapped_directory_message() -> Any:
    """The protocol buffer that lists the tensors of a .pbmm."""
    from tensorflow.core.util.memmapped_file_system_pb2 import MemmappedFileSystemDirectory

    return MemmappedFileSystemDirectory()


def tensorflow_context() -> Any:
    """The only way to configure the coordination service of synchronous workers."""
    from tensorflow.python.eager import context

    return context.context()


def op_determinism_enabled() -> bool:
    """TensorFlow has a public way to turn it on, and none to ask."""
    from tensorflow.python.framework import config

    return config.is_op_determinism_enabled()
