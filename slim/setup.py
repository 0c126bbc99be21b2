"""deepspeech-tf without what only training needs: `pip install ./slim`. See docs/using-a-model.md.

It is the same package under the same name, as version X+slim, so pip replaces either installation with the other.
"""

import configparser
import os
import re
import runpy
from pathlib import Path

from setuptools import setup

FOR_TRAINING = {
    "ai-edge-litert", "flatbuffers", "huggingface-hub", "keras", "keras-tuner", "nvidia-ml-py", "onnx", "protobuf",
    "safetensors", "scikit-learn", "tensorboard", "tensorflow", "tensorflow-io",
}  # fmt: skip

ROOT = Path(__file__).resolve().parents[1]
os.chdir(ROOT)  # where setuptools finds setup.cfg, which gives all else
config = configparser.ConfigParser()
config.read(ROOT / "setup.cfg")
requirements = config["options"]["install_requires"].strip().splitlines()
setup(
    version=runpy.run_path(str(ROOT / "deepspeech_tf" / "__init__.py"))["__version__"] + "+slim",
    install_requires=[each for each in requirements if re.split(r"[^\w-]", each)[0] not in FOR_TRAINING],
)
