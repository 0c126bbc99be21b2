"""Input past the limits of docs/files.md is refused quickly and in little memory, and no file runs code."""

import contextlib
import gzip
import io
import itertools
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf import files
from deepspeech_tf.checkpoints import archive, runlog
from deepspeech_tf.checkpoints.sources import open_model
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.data.alphabet import ENGLISH, read_alphabet
from deepspeech_tf.data.audio.reading import MAX_CLIP_S, read_audio, stream_audio
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.data.manifests.sdb import RAW_OPUS
from deepspeech_tf.decoding.lm.load import load_scorer
from deepspeech_tf.decoding.lm.sentences import TextFile
from deepspeech_tf.errors import UserError
from lm_helpers import make_scorer
from test_sdb import sdb

GIGABYTE = 1 << 30


@contextlib.contextmanager
def within(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def refused(cause, megabytes=20):
    with within(megabytes), pytest.raises(UserError, match=cause):
        yield


def padded(path, start, size=GIGABYTE):
    """A huge file that takes no room on disk."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return str(path)


def encoded(num_samples, kind, rate=8000):
    file = io.BytesIO()
    soundfile.write(file, np.zeros(num_samples, np.int16), rate, format=kind)
    return file.getvalue()


def checkpoint():
    file, spec = io.BytesIO(), ModelSpec(ModelOptions(), FeatureOptions(), ENGLISH)
    archive.write_checkpoint(file, spec, {"small": np.ones(2), "large": np.ones(1000)}, {}, {"epoch": 1, "step": 1})
    return file.getvalue()


CHECKPOINT = checkpoint()


@pytest.mark.parametrize("read", [read_manifest, read_alphabet, lambda path: Config.of(config=path)], ids=range(3))
def test_an_endless_line(tmp_path, read):
    with refused("line 2 is over 1,000,000 characters"):
        read(padded(tmp_path / "file", b"wav_filename,transcript\n"))


def test_a_cell_that_is_never_closed(tmp_path):
    (tmp_path / "a.csv").write_text('wav_filename,transcript\na.wav,"' + "some words\n" * 200_000)
    with refused("line 2: a cell is over 131,072 characters"):
        read_manifest(str(tmp_path / "a.csv"))


def test_a_large_file_given_as_a_small_one(tmp_path):
    (tmp_path / "text").write_text("a line of a large corpus\n" * 200_000)
    with refused("over 1,000,000 characters"):
        files.read_text(tmp_path / "text")


def test_a_gzip_file_that_unpacks_to_an_endless_line(tmp_path):
    (tmp_path / "text.gz").write_bytes(gzip.compress(b"a" * (1 << 20)) * 1024)
    with refused("line 1 is over 20,000,000 characters", megabytes=60):
        TextFile(str(tmp_path / "text.gz"))


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("epochs:\n" + "- " * 100_000, "nested over 20 deep"),
        (LAUGHS, "over 20,000 values"),
        (f"dev_files: [&a {'x' * 20_000}{', *a' * 1000}]", "over 20,000 values"),
        ("dev_files: &a [*a]", "holds itself"),
    ],
    ids=range(4),
)
def test_yaml_that_is_too_deep_or_swells(tmp_path, content, cause):
    (tmp_path / "c.yaml").write_text(content)
    with refused(cause):
        Config.of(config=tmp_path / "c.yaml")


def test_a_runs_config_that_swells_is_left_out_of_its_record(tmp_path):
    (tmp_path / runlog.CONFIG_FILE).write_text(LAUGHS)
    (tmp_path / runlog.METRICS_FILE).touch()
    assert not runlog.read_run(tmp_path).config


def test_the_longest_clip_is_read_and_a_longer_one_refused_by_its_header():
    assert len(read_audio(encoded(MAX_CLIP_S * 4000, "FLAC", 4000), 4000, "clip").samples) == MAX_CLIP_S * 4000
    content = encoded(MAX_CLIP_S * 4000 + 1, "FLAC", 4000)
    with refused("over 600 s long", megabytes=1):
        read_audio(content, 16000, "clip")


def test_a_huge_wav_with_no_length_streams_and_is_refused_as_a_clip(tmp_path):
    path = padded(tmp_path / "a.wav", encoded(0, "WAV"))
    with within(megabytes=20):
        assert sum(map(len, itertools.islice(stream_audio(path, 8000), 3))) >= 30 * 8000
    with refused("over 600 s long"):
        read_audio(path, 16000)


def test_a_wav_of_endless_empty_chunks(tmp_path):
    with refused("chunks hold no audio"):
        read_audio(padded(tmp_path / "a.wav", b"RIFF\0\0\0\0WAVE"), 16000)


def test_sizes_that_an_sdb_declares(tmp_path):
    with refused("its schema claims 536,870,912 bytes"):
        read_manifest(padded(tmp_path / "a.sdb", b"SAMPLEDB" + struct.pack(">Q", GIGABYTE // 2)))
    (tmp_path / "a.sdb").write_bytes(sdb([(struct.pack(">IIBB", 2**32 - 2, 8000, 1, 2), b"one")], RAW_OPUS))
    with refused("over 600 s long"):
        read_manifest(str(tmp_path / "a.sdb"))[0].read(16000)


def test_a_scorer_whose_word_list_loops(tmp_path):
    path = make_scorer(tmp_path)[0]
    content = bytearray(path.read_bytes())
    np.frombuffer(content, "<i4", 4 * 15, len(content) - 16 * 15)[3::4] = 0  # the last arcs lead back to the start
    path.write_bytes(content)
    with refused("its word list has no end"):
        load_scorer(str(path), ENGLISH)


def test_a_checkpoint_that_unpacks_to_far_more_than_its_size(tmp_path):
    (tmp_path / "model").write_bytes(CHECKPOINT)
    with zipfile.ZipFile(tmp_path / "model", "a", zipfile.ZIP_DEFLATED) as file, file.open("weights/a.npy", "w") as npy:
        np.save(npy, np.zeros(30_000_000, np.uint8))
    with refused("damaged"):
        open_model(tmp_path / "model", "auto")


@given(st.integers(0, 1500) | st.integers(-300, -1), st.sampled_from([b"\0", b"(", b"\xff", b"\xff\xff\xff\x7f"]))
def test_a_damaged_checkpoint_is_refused_or_reads_the_same(tmp_path_factory, position, damage):
    path, position = tmp_path_factory.getbasetemp() / "damaged.zip", position % len(CHECKPOINT)
    path.write_bytes(CHECKPOINT[:position] + damage + CHECKPOINT[position + len(damage) :])
    with contextlib.suppress(UserError):
        assert all((array == 1).all() for array in archive.read_checkpoint(path).model.weights.values())


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_pickle_or_yaml_tag_is_run(tmp_path):
    trace, path = tmp_path / "ran", tmp_path / "file"
    pickle.loads(pickle.dumps(Touch(trace))).close()
    trace.unlink()  # so the trap works

    path.write_bytes(pickle.dumps(Touch(trace)))
    with pytest.raises(UserError, match="is not a model"):
        open_model(path, "auto")
    with pytest.raises(UserError, match="nor an ARPA file"):
        load_scorer(str(path), ENGLISH)

    # Padded to the size that the header declares, so that nothing but the ban on pickles stops it.
    path.write_bytes(CHECKPOINT)
    with zipfile.ZipFile(path, "a") as file, file.open("weights/a.npy", "w") as npy:
        np.lib.format.write_array_header_1_0(npy, {"descr": "|O", "fortran_order": False, "shape": (100,)})
        npy.write(pickle.dumps(Touch(trace)).ljust(800))
    with pytest.raises(UserError, match="damaged"):
        open_model(path, "auto")

    path.write_text(f"dev_files: !!python/object/apply:builtins.open ['{trace}', w]\n")
    with pytest.raises(UserError, match="line 1: YAML tags"):
        Config.of(config=path)
    assert not trace.exists()
