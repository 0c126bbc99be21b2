import subprocess
import sys

from helpers import ROOT


def test_a_program_that_imports_us_keeps_the_optional_parts_of_keras():
    program = (
        "from deepspeech_tf.backend import keras; import sklearn.base; "
        "print(issubclass(keras.wrappers.SKLearnClassifier, sklearn.base.BaseEstimator))"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout == "True\n"
