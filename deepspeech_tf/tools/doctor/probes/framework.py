"""TensorFlow itself: does it import, which GPUs does it list, and does tensorflow-io work beside it."""

import importlib.util
import os
import warnings
from dataclasses import dataclass

from deepspeech_tf.tools.doctor import child

LISTING = "listing TensorFlow's devices"
TRYING_IO = "trying tensorflow-io"


@dataclass(frozen=True)
class Framework:
    version: str = ""
    keras_version: str = ""
    computes: bool = False  # it imported, with Keras, and multiplied two matrices on the CPU
    gpus: tuple[str, ...] = ()  # their names
    io_version: str = ""  # empty if tensorflow-io is not installed
    io_error: str = ""  # why its audio operations do not work
    io_compiled: bool = False
    failure: child.Failure | None = None
    log: str = ""


def probe(patience_s: float = child.PATIENCE_S, with_gpus: bool = True) -> Framework:
    answer = child.ask(_in_child, "gpus" if with_gpus else "cpu", patience_s=patience_s)
    return Framework(**answer.facts, failure=answer.failure, log=answer.log)


def _in_child(send: child.Send, devices: str) -> None:
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="0", KERAS_BACKEND="tensorflow")  # its log may name a cause
    if devices == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    send(stage="importing TensorFlow")
    import tensorflow as tf

    send(version=tf.__version__, stage="importing Keras")
    import keras

    send(keras_version=keras.__version__, stage=LISTING)
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    send(gpus=tuple(each.get("device_name", "GPU") for each in details), stage="computing on the CPU")
    tf.config.set_visible_devices([], "GPU")  # claims no GPU memory, which is being measured meanwhile
    product = tf.matmul([[1.0, 2.0]], [[3.0], [4.0]]).numpy().tolist()
    if product != [[11.0]]:
        raise ArithmeticError(f"1 x 3 + 2 x 4 gave {product}")
    send(computes=True, stage=TRYING_IO)
    if importlib.util.find_spec("tensorflow_io"):
        _try_io(send)


def _try_io(send: child.Send) -> None:
    import tensorflow as tf

    warnings.simplefilter("ignore")  # it warns at length about its compiled parts
    try:
        import tensorflow_io as tfio

        send(io_version=tfio.__version__)
        sound = tf.constant([0.0, 0.5, 0.5, 0.0])
        tfio.audio.trim(sound, axis=0, epsilon=0.1)
        tfio.audio.fade(sound, fade_in=1, fade_out=1, mode="linear")
    except Exception as error:
        send(io_error=child.brief(error))
        return
    try:
        tfio.audio.resample(sound, 16000, 8000)
    except NotImplementedError:  # how it says that its compiled library does not load
        return
    send(io_compiled=True)
