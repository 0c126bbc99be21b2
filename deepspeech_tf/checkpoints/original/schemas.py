"""The generated readers and writers of TensorFlow's file formats, which its public API leaves out."""

import deepspeech_tf.backend  # noqa: F401 - TensorFlow must first be imported with our settings

# isort: split
from ai_edge_litert import schema_py_generated as tflite
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.util.memmapped_file_system_pb2 import MemmappedFileSystemDirectory

__all__ = ["DecodeError", "MemmappedFileSystemDirectory", "SavedModel", "tflite"]
