"""A new family is one module: with toy_family.py as its only addition, a copy of the package does everything."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from corpora import events, make_csv, stored
from helpers import DATA, ROOT

pytestmark = pytest.mark.slow


def test_a_family_of_stock_layers_trains_resumes_fine_tunes_evaluates_and_exports(tmp_path):
    shutil.copytree(ROOT / "deepspeech_tf", tmp_path / "deepspeech_tf")
    shutil.copy(Path(__file__).with_name("toy_family.py"), tmp_path / "deepspeech_tf/models/families/toy.py")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, __file__], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Network: Toy" in done.stderr and "Checked the int8 .tflite" in done.stderr
    assert (tmp_path / "export/output_graph_saved_model/saved_model.pb").is_file()


def use_the_toy():
    from deepspeech_tf import api
    from deepspeech_tf.cli.main import main

    def command(*words):
        assert main([str(word) for word in words]) == 0

    english, russian = make_csv(Path("en/train.csv"), 6), make_csv(Path("ru/train.csv"), 4, "ru")
    train = ("train", "--model", "toy", "--toy_width", 8, "--train_files", english, "--train_batch_size", 2)
    train += ("--alphabet_config_path", DATA / "alphabet.txt")
    command(*train, "--checkpoint_dir", "whole", "--epochs", 2)
    command(*train, "--checkpoint_dir", "resumed", "--epochs", 1)
    halfway = stored(Path("resumed")).model.weights
    command(*train, "--checkpoint_dir", "resumed", "--epochs", 1)
    command(*train, "--checkpoint_dir", "no_dropout", "--epochs", 1, "--dropout_rate", 0)
    whole, resumed = (stored(Path(name)).model.weights for name in ("whole", "resumed"))
    assert {f"attention/{part}/kernel" for part in ("query", "key", "value", "attention_output")} <= whole.keys()
    for name, value in whole.items():
        assert np.array_equal(resumed[name], value), name
        assert not np.array_equal(halfway[name], value), name
    assert events(Path("no_dropout"))[0]["train_loss"] != events(Path("whole"))[0]["train_loss"]

    command(
        *("train", "--load_checkpoint_dir", "whole", "--save_checkpoint_dir", "tuned", "--train_files", russian),
        *("--drop_source_layers", 1, "--freeze_source_layers", 1, "--epochs", 1, "--optimizer", "muon"),
    )
    tuned = stored(Path("tuned")).model
    assert "д" in tuned.alphabet.labels
    for name, value in whole.items():
        assert np.array_equal(tuned.weights[name], value) == name.startswith("projection/"), name

    test_file = make_csv(Path("test/test.csv"), 3, start=6)
    alone, batched = (api.evaluate("whole", test_file, test_batch_size=size)[0] for size in (1, 3))
    assert batched.loss == pytest.approx(alone.loss, rel=1e-4)
    assert api.load_model("whole").transcribe(DATA / "en/audio/test-000.opus").duration_s > 0
    command("export", "--checkpoint_dir", "tuned", "--export_dir", "export")  # which checks what it wrote


if __name__ == "__main__":
    use_the_toy()
