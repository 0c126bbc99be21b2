import os
import tempfile

import pytest

# Set before anything is imported, and inherited by the commands that tests start.
_HOME = tempfile.TemporaryDirectory(prefix="deepspeech-tf-tests-")
os.environ["XDG_CACHE_HOME"] = os.path.join(_HOME.name, "cache")
os.environ["XDG_DATA_HOME"] = os.path.join(_HOME.name, "data")
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, which saves importing TensorFlow again: cli("train", "--epochs", 1)."""
    from deepspeech_tf.cli.main import main
    from helpers import Result

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return Result(code, *capsys.readouterr())

    return run
