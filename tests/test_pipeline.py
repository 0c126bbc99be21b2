import os
import sys

import numpy as np
import pytest
import soundfile

from corpora import demo_rows, make_csv
from deepspeech_tf import audio, batching, features, silence
from deepspeech_tf.alphabet import ENGLISH
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.errors import UserError
from deepspeech_tf.manifests.check import check_corpus
from deepspeech_tf.manifests.corpus import read_listings
from deepspeech_tf.manifests.csv import write_csv
from deepspeech_tf.manifests.sample import Sample
from deepspeech_tf.pipeline import Pipeline

FRAMES = np.sort(np.random.default_rng(0).integers(50, 800, 1003))


def opened(csv, **options):
    config = Config.of(train_files=csv, **options)
    clips = check_corpus(read_listings(config.data, False), ENGLISH, config.features, config.data).sets[0]
    return clips, Pipeline(ModelSpec(config.model, config.features, ENGLISH), config.data)


def whole_batch(clips, pipeline):
    return next(pipeline.batches(clips, [np.arange(len(clips))]))


@pytest.fixture
def reads(monkeypatch):
    """The clips that get decoded from here on."""
    paths, read = [], Sample.read
    monkeypatch.setattr(Sample, "read", lambda sample, rate: (paths.append(sample.path), read(sample, rate))[1])
    return paths


def test_first_epoch_is_short_to_long_and_later_ones_are_seeded_shuffles():
    orders = [
        np.concatenate(batching.plan_epoch(FRAMES, 16, *key)).tolist() for key in ((1, 0), (1, 1), (1, 2), (2, 1))
    ]
    assert orders[0] == list(range(len(FRAMES)))
    assert all(sorted(order) == orders[0] for order in orders)
    assert len(set(map(tuple, orders))) == 4
    assert np.concatenate(batching.plan_epoch(FRAMES, 16, 1, 1)).tolist() == orders[1]


def test_buckets_keep_padding_small_and_the_partial_batch():
    plan = batching.plan_epoch(FRAMES, 16, 1, 3)
    assert sorted(map(len, plan)) == [11] + [16] * 62
    assert batching.padding_share(FRAMES, plan) < 0.05


def test_batches_hold_the_planned_clips(tmp_path):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 7))
    plan = batching.plan_epoch(clips.frames, 3, 0, 1)
    for indices, batch in zip(plan, pipeline.batches(clips, plan), strict=True):
        for row, index in enumerate(indices):
            sample = clips.samples[index]
            expected = features.mfcc(sample.read(16000).samples, pipeline.spec.features)
            assert np.array_equal(batch.features[row, : batch.lengths[row]], expected)
            assert ENGLISH.decode(batch.labels[row, : batch.label_lengths[row]]) == sample.transcript


def test_reading_keeps_only_a_few_batches_ahead(tmp_path, reads, monkeypatch):
    monkeypatch.setattr("deepspeech_tf.pipeline.usable_cores", lambda: 2)
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 1))
    reads.clear()
    for taken, _ in enumerate(pipeline.batches(clips, [np.arange(1)] * 60), 1):
        assert len(reads) <= taken + 8


def test_feature_cache_is_used_until_the_clip_or_the_settings_change(tmp_path, reads):
    csv, cache = make_csv(tmp_path / "a.csv", 3), tmp_path / "cache"
    clips, pipeline = opened(csv, feature_cache=cache)
    first = whole_batch(clips, pipeline)
    reads.clear()
    assert np.array_equal(whole_batch(*opened(csv, feature_cache=cache)).features, first.features)
    assert not reads
    changed = clips.samples[0]
    soundfile.write(changed.path, changed.read(16000).samples / 2, 16000, format="WAV")
    assert np.array_equal(whole_batch(*opened(csv, feature_cache=cache)).features, whole_batch(*opened(csv)).features)
    finer = whole_batch(*opened(csv, feature_cache=cache, feature_win_step=10))
    assert finer.lengths[0] > 1.9 * first.lengths.numpy()[0]


def test_damaged_cache_is_announced_and_passed_over(cli, tmp_path):
    (tmp_path / "cache.sqlite").write_text("not a database" * 100)
    csv = make_csv(tmp_path / "a.csv", 2)
    flags = ("--checkpoint_dir", tmp_path / "run", "--n_hidden", 8, "--epochs", 1)
    result = cli("train", "--train_files", csv, "--feature_cache", tmp_path / "cache", *flags)
    assert (result.code, result.err.count("cannot be used")) == (0, 1)


def test_clip_that_vanishes_after_the_check_is_named(tmp_path):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 3))
    os.remove(clips.samples[1].path)
    with pytest.raises(UserError, match=rf"a.csv, line {clips.samples[1].line}: .*no such file"):
        whole_batch(clips, pipeline)


@pytest.mark.parametrize(("transcript", "fewest"), [("hi", 0), ("ab" * 70, 140)])
def test_silence_is_trimmed_but_never_below_what_the_text_needs(tmp_path, transcript, fewest):
    pytest.importorskip("tensorflow_io")
    speech = audio.read_audio(demo_rows(1)[0][0], 16000).samples
    hiss = np.random.default_rng(0).normal(0, 1e-4, 32000)
    soundfile.write(tmp_path / "a.wav", np.concatenate([hiss, speech, hiss]), 16000)
    write_csv(tmp_path / "a.csv", [(tmp_path / "a.wav", transcript)])
    clips, pipeline = opened(tmp_path / "a.csv", trim_silence=True)
    frames = int(whole_batch(clips, pipeline).lengths[0])
    assert frames == fewest or (not fewest and abs(frames - len(speech) / 320) < 20)
    assert clips.seconds[0] == pytest.approx(frames * 0.02, abs=0.02)


def test_trimming_without_tensorflow_io_stops_and_says_why(tmp_path, monkeypatch):
    silence.tensorflow_io.cache_clear()
    monkeypatch.setitem(sys.modules, "tensorflow_io", None)
    with pytest.raises(UserError, match="--trim_silence needs tensorflow-io"):
        opened(make_csv(tmp_path / "a.csv", 1), trim_silence=True)
