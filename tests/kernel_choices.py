"""Making the ops choose each of their kernels, and telling from a graph which they chose."""

import contextlib
from unittest import mock

import cudnn_stand_ins
from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native

KERNELS = ["tuned", "plain", "cudnn"]
LOOPS = {"While", "StatelessWhile"}
PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def reported_gpu():
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    return mock.patch.object(tf.config, "list_logical_devices", lambda kind=None: [gpu])


@contextlib.contextmanager
def using(kernel):
    contexts = {"tuned": [], "plain": [native.plain_ops()], "cudnn": [reported_gpu(), cudnn_stand_ins.standing_in()]}
    with contextlib.ExitStack() as stack:
        for context in contexts[kernel]:
            stack.enter_context(context)
        yield
