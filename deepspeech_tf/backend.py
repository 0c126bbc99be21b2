"""TensorFlow and Keras, imported quietly and with the settings that must precede their import."""

import logging
import os

from deepspeech_tf.console import log, native_noise_hidden
from deepspeech_tf.errors import UserError

os.environ["KERAS_BACKEND"] = "tensorflow"
# TensorFlow turns oneDNN on by itself only for some CPUs, though wide networks need it on all.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
if log.isEnabledFor(logging.DEBUG):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
else:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

try:
    with native_noise_hidden():
        import keras
        import tensorflow as tf
except ImportError as error:
    raise UserError(
        f"TensorFlow cannot be imported: {error}\n"
        "Install it with `pip install -r requirements.txt`, or let `deepspeech-tf doctor` find the cause."
    ) from None

if not log.isEnabledFor(logging.DEBUG):
    tf.get_logger().setLevel(logging.ERROR)

__all__ = ["keras", "tf"]
