"""TensorFlow and Keras, imported quietly and with the settings that must precede their import."""

import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator

from deepspeech_tf.console import log, native_noise_hidden
from deepspeech_tf.errors import UserError
from deepspeech_tf.installation import not_installed

os.environ["KERAS_BACKEND"] = "tensorflow"
# TensorFlow turns oneDNN on by itself only for some CPUs, though wide networks need it on all.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
if log.isEnabledFor(logging.DEBUG):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
else:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@contextlib.contextmanager
def _quickly() -> Iterator[None]:
    """Saves two or three seconds of every command. A program that imports us keeps all of Keras's optional parts."""
    optional = {"scipy.signal", "sklearn"} if "deepspeech_tf.cli.main" in sys.modules else set()
    collecting, unwanted = gc.isenabled(), optional - sys.modules.keys()
    gc.disable()
    sys.modules.update(dict.fromkeys(unwanted))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in unwanted:
            del sys.modules[name]
        gc.freeze()  # what was imported stays for good, so no later collection, or the exit, need walk through it
        if collecting:
            gc.enable()


try:
    with native_noise_hidden(), _quickly():
        import keras
        import tensorflow as tf
except ImportError as error:
    if isinstance(error, ModuleNotFoundError) and error.name in ("keras", "tensorflow"):
        raise UserError(not_installed(error)) from None
    raise UserError(
        f"TensorFlow cannot be imported: {error}\n"
        "Install it with `pip install -r requirements.txt`, or let `deepspeech-tf doctor` find the cause."
    ) from None

if not log.isEnabledFor(logging.DEBUG):
    tf.get_logger().setLevel(logging.ERROR)

__all__ = ["keras", "tf"]
