"""Running out of memory, or a failure inside cuDNN, told in terms of the batch that caused it."""

import contextlib
from collections.abc import Iterator

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.console import count
from deepspeech_tf.errors import UserError
from deepspeech_tf.manifests.corpus import ClipSet


@contextlib.contextmanager
def out_of_memory_explained(clips: ClipSet, indices: np.ndarray) -> Iterator[None]:
    try:
        yield
    except (tf.errors.ResourceExhaustedError, tf.errors.InternalError) as error:
        in_cudnn = "Rnn" in error.message  # it reports a workspace that does not fit as an internal error
        if isinstance(error, tf.errors.InternalError) and not in_cudnn:
            raise
        longest = indices[clips.seconds[indices].argmax()]
        cause = "cuDNN failed, most likely for lack of memory," if in_cudnn else "Memory ran out"
        raise UserError(
            f"{cause} on a batch of {count(len(indices), 'clip')}. The longest is {clips.seconds[longest]:.1f} s: "
            f"{clips.samples[longest].name}. Lower --{clips.role.replace('metrics', 'dev')}_batch_size or cut the "
            "longest clips. `deepspeech-tf doctor` lists what else holds the GPU's memory."
        ) from None
