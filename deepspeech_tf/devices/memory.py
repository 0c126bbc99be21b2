"""Running out of memory, or a failure inside cuDNN, told in terms of the batch that caused it."""

import contextlib
from collections.abc import Iterator

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.console import count
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.errors import UserError

# A GPU that is full often fails in these words, and not as "resource exhausted".
_LIKELY_MEMORY = (
    "Rnn",
    "Dst tensor is not initialized",
    "dnn implementation",
    "out of memory",
    "No algorithm",
    "launch fail",
    "Failed to allocate",
    "No DNN",
)
_VAGUE_ERRORS = (tf.errors.InternalError, tf.errors.UnknownError, tf.errors.NotFoundError)
_WHILE_BUILDING = "while building the network. Lower --n_hidden or --channels, or use a device with more memory"
_OTHER_USERS = "`deepspeech-tf doctor` lists what else holds a GPU's memory."


class OutOfMemory(UserError):
    def __init__(self, cause: str, advice: str = _OTHER_USERS) -> None:
        super().__init__(f"{cause} {advice}")
        self.advice = advice


@contextlib.contextmanager
def out_of_memory_explained(
    clips: ClipSet | None = None, indices: np.ndarray | None = None, advice: str = _WHILE_BUILDING
) -> Iterator[None]:
    """Turn a lack of memory into a UserError. `clips` and `indices` name the batch that is being worked on, if any."""
    try:
        yield
    except (tf.errors.ResourceExhaustedError, *_VAGUE_ERRORS) as error:
        cause, more = "Memory ran out", _OTHER_USERS
        if not isinstance(error, tf.errors.ResourceExhaustedError):
            words = [line.strip() for line in error.message.splitlines() if any(w in line for w in _LIKELY_MEMORY)]
            if not words:
                raise
            cause = "The GPU failed, most likely for lack of memory,"
            more = f'The GPU said "{words[-1][:200]}", which can also be a fault of cuDNN or the driver. {more}'
        if clips is not None and indices is not None:
            longest = indices[clips.seconds[indices].argmax()]
            fix = f"Halve --{clips.role.replace('metrics', 'dev')}_batch_size"
            if clips.role == "train":
                fix += (
                    " or --train_batch_seconds and double --gradient_accumulation, which keeps the updates as they are"
                )
            advice = (
                f"on a batch of {count(len(indices), 'clip')}. The longest is {clips.seconds[longest]:.1f} s: "
                f"{clips.samples[longest].name}. {fix}, or cut the longest clips"
            )
        raise OutOfMemory(f"{cause} {advice}.", more) from None
