import gc
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from corpora import TINY, demo_rows, events, make_csv
from deepspeech_tf import console
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.data import batching, silence
from deepspeech_tf.data.alphabet import ENGLISH
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.manifests import probe
from deepspeech_tf.data.manifests.cache import ClipCache
from deepspeech_tf.data.manifests.check import check_corpus
from deepspeech_tf.data.manifests.csv import write_csv
from deepspeech_tf.data.manifests.listing import read_listings
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.data.pipeline import Draws, Pipeline
from deepspeech_tf.data.read_ahead import read_ahead
from deepspeech_tf.devices.machine import python_path
from deepspeech_tf.errors import UserError

FRAMES = np.sort(np.random.default_rng(0).integers(50, 800, 1003))


LOGMEL = {"feature_type": "logmel", "feature_normalization": "band", "feature_win_len": 20, "feature_win_step": 10}
DRAWS = Draws(seed=1, epoch=2, clock=0.0, clock_step=0.0)


def opened(csv, folder=None, **options):
    config = Config.of(train_files=csv, **options)
    clips = check_corpus(read_listings(config.data), ENGLISH, config.features, config.data).sets[0]
    return clips, Pipeline(ModelSpec(config.model, config.features, ENGLISH), config.data, config.augmentation, folder)


def run_script(script):
    environment = {**os.environ, "PYTHONPATH": python_path()}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120)


def whole_batch(clips, pipeline, draws=None):
    return next(pipeline.batches(clips, [np.arange(len(clips))], draws))


def rows_of(clips, pipeline, plan, draws):
    """Each clip's features, by its index."""
    return {
        int(index): batch.features.numpy()[row, : batch.lengths[row]]
        for indices, batch in zip(plan, pipeline.batches(clips, plan, draws), strict=True)
        for row, index in enumerate(indices)
    }


@pytest.fixture
def notices(capsys):
    console.configure(1)
    return lambda: capsys.readouterr().err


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


def test_speed_factors_add_no_padding_even_to_the_first_epoch():
    played = (FRAMES / np.random.default_rng(0).choice([0.9, 1, 1.1], len(FRAMES))).astype(int)
    plain = batching.padding_share(FRAMES, batching.plan_epoch(FRAMES, 16, 1, 1))
    assert all(batching.padding_share(played, batching.plan_epoch(played, 16, 1, n)) < plain for n in range(3))


def test_plans_by_clips_are_those_that_stored_runs_resume():
    plan = batching.plan_epoch(np.arange(100, 110), 4, 4568, 1)
    assert [batch.tolist() for batch in plan] == [[5, 7, 9, 3], [2, 0, 1, 4], [6, 8]]
    assert np.concatenate(batching.plan_epoch(FRAMES[::-1], 16, 1, 0)).tolist() == list(range(len(FRAMES)))


@pytest.mark.parametrize("batch_frames", [500, 2000, 6000])
def test_batches_by_frames_are_full_and_never_over(batch_frames):
    plans = [batching.plan_epoch(FRAMES, 1, 1, epoch, batch_frames) for epoch in range(4)]
    for plan in plans:
        assert sorted(np.concatenate(plan)) == list(range(len(FRAMES)))
        shapes = [(len(batch), batching.padded_frames(FRAMES[batch].max())) for batch in plan]
        assert all(rows == 1 or rows * frames <= batch_frames for rows, frames in shapes)
        assert sum((rows + 1) * frames <= batch_frames for rows, frames in shapes) <= 2
        assert len(set(shapes)) <= len({frames for _, frames in shapes}) + 2
        assert batching.padding_share(FRAMES, plan) < 0.05
    lengths = [batching.padded_frames(FRAMES[batch].max()) for batch in plans[0]]
    assert lengths == sorted(lengths)
    assert {frozenset(batch) for batch in plans[1]} != {frozenset(batch) for batch in plans[2]}
    assert FRAMES[::-1][batching.plan_epoch(FRAMES[::-1], 1, 1, 0, batch_frames)[0]].max() > 790


def test_no_remnant_of_a_few_clips_makes_a_batch():
    assert sorted(map(len, batching.plan_epoch(np.full(21, 100), 1, 1, 1, 1000))) == [5, 6, 10]


def test_padded_lengths_are_few_aligned_and_close():
    lengths = np.arange(1, 60_001)  # the longest clip, at 10 ms
    padded = np.array([batching.padded_frames(length) for length in lengths])
    assert (padded >= lengths).all() and (padded - lengths <= np.maximum(7, lengths / 64)).all()
    assert not (padded % np.where(lengths > 256, 8, 4)).any()
    assert len(set(padded[:2000])) < 230 and len(set(padded)) < 550


def test_split_deals_out_every_clip_and_similar_work():
    batch = np.random.default_rng(0).permutation(len(FRAMES))[:203]
    parts = batching.split(FRAMES, batch, 4)
    assert sorted(np.concatenate(parts)) == sorted(batch)
    work = [len(part) * FRAMES[part].max() for part in parts]
    assert max(work) < 1.1 * min(work)
    assert list(map(len, batching.split(FRAMES, batch[:2], 3))) == [1, 1, 0]


def test_batches_hold_the_planned_clips(tmp_path):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 7))
    plan = batching.plan_epoch(clips.frames, 3, 0, 1)
    for indices, batch in zip(plan, pipeline.batches(clips, plan), strict=True):
        for row, index in enumerate(indices):
            sample = clips.samples[index]
            expected = pipeline.spec.features.extractor(sample.read(16000).samples)
            assert np.array_equal(batch.features[row, : batch.lengths[row]], expected)
            assert not batch.features[row, batch.lengths[row] :].numpy().any()
            assert batch.features.shape[1] == batching.padded_frames(clips.frames[indices].max())
            assert ENGLISH.decode(batch.labels[row, : batch.label_lengths[row]]) == sample.transcript


def test_reading_keeps_only_a_few_batches_ahead(tmp_path, reads, monkeypatch):
    monkeypatch.setattr("deepspeech_tf.data.read_ahead.usable_cores", lambda: 2)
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


@pytest.mark.parametrize("device", [None, "/CPU:0"])
def test_clip_that_vanishes_after_the_check_is_named_also_when_batches_are_copied_ahead(tmp_path, device):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 3))
    assert next(pipeline.batches(clips, [np.arange(3)], None, device)).lengths.numpy().tolist() == list(clips.frames)
    os.remove(clips.samples[1].path)
    with pytest.raises(UserError, match=rf"a.csv, line {clips.samples[1].line}: .*no such file"):
        next(pipeline.batches(clips, [np.arange(3)], None, device))


def test_what_an_earlier_reader_cached_is_worked_out_again(tmp_path):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 1), feature_cache=tmp_path / "features")
    pipeline.cache.put([(clips.samples[0], 1.0, np.ones((clips.frames[0] - 1, 26), np.float32))])
    assert whole_batch(clips, pipeline).lengths.numpy().tolist() == list(clips.frames)
    unread = Sample(shutil.copy(clips.samples[0].path, tmp_path / "b.opus"), "", "", 0)
    ClipCache(probe.open_cache(16000).path, "16000").put([(unread, probe.Probe(5, 16000, 1).packed())])
    assert next(probe.probe_clips([unread], 16000))[1].num_samples > 5


@pytest.mark.parametrize("factors", ["1", "0.9"])
def test_clip_that_is_replaced_by_a_longer_one_is_named(tmp_path, factors):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 2), tmp_path, speed_factors=factors)
    played = pipeline.for_epoch(clips, 0, 0)
    whole_batch(played, pipeline)
    soundfile.write(clips.samples[0].path, np.tile(clips.samples[0].read(16000).samples, 2), 16000, format="WAV")
    with pytest.raises(UserError, match=rf"line {clips.samples[0].line}: .*has changed since the corpus was checked"):
        whole_batch(played, pipeline)


@pytest.mark.parametrize(("transcript", "fewest"), [("hi", 0), ("ab" * 70, 140)])
def test_silence_is_trimmed_but_never_below_what_the_text_needs(tmp_path, transcript, fewest):
    pytest.importorskip("tensorflow_io")
    speech = reading.read_audio(demo_rows(1)[0][0], 16000).samples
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


def test_cache_of_the_first_release_is_still_read(tmp_path, reads):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 1), feature_cache=tmp_path / "cache")
    settings = "mfcc FeatureOptions(audio_sample_rate=16000, feature_win_len=32, feature_win_step=20) trim=False"
    stored = np.full((clips.frames[0], 26), 7, np.float32)
    ClipCache(tmp_path / "cache.sqlite", settings).put([(clips.samples[0], stored.tobytes())])
    assert np.array_equal(whole_batch(clips, pipeline).features[0, : len(stored)], stored)


def test_one_cache_keeps_every_kind_of_features_apart(tmp_path):
    csv = make_csv(tmp_path / "a.csv", 1)
    for options in (
        {},
        {"feature_normalization": "all"},
        {"feature_normalization": "band"},
        {"feature_type": "logmel", "n_mels": 26},
        {"feature_type": "logmel", "n_mels": 13},
        {"feature_type": "spectrogram"},
    ):
        cached = whole_batch(*opened(csv, feature_cache=tmp_path / "cache", **options))
        assert np.array_equal(cached.features, whole_batch(*opened(csv, **options)).features)


def test_speeds_are_drawn_for_each_epoch_and_computed_once(tmp_path, reads, notices):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 4), tmp_path / "run", speed_factors="0.9,1,1.1", **LOGMEL)
    reads.clear()
    seen = {}
    for epoch in range(16):
        played = pipeline.for_epoch(clips, 1, epoch)
        assert played.frames.tolist() == pipeline.for_epoch(clips, 1, epoch).frames.tolist()
        np.testing.assert_allclose(played.seconds, played.frames / 100, atol=0.04)
        for index, matrix in rows_of(played, pipeline, [np.arange(4)], None).items():
            assert len(matrix) == played.frames[index]
            factor = round(float(clips.frames[index] / len(matrix)), 1)
            assert np.array_equal(seen.setdefault((index, factor), matrix), matrix)
    assert set(seen) == {(index, factor) for index in range(4) for factor in (0.9, 1, 1.1)}
    assert len(reads) == 12
    announced_mb = int(notices().split("will take about ")[1].split()[0])
    assert (tmp_path / "run" / "features.sqlite").stat().st_size / 1e6 == pytest.approx(announced_mb, abs=0.7)
    assert whole_batch(played.select(np.array([3, 1])), pipeline).lengths.numpy().tolist() == [*played.frames[[3, 1]]]


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("factors", ["0.9,1.5", "1.5"])
def test_nothing_makes_a_clip_too_short_for_its_text(tmp_path, notices, factors, trim):
    if trim:
        pytest.importorskip("tensorflow_io")
    path = demo_rows(1)[0][0]
    frames = 1 + (len(reading.read_audio(path, 16000).samples) - 320) // 160
    text = ("ab" * frames)[: frames // 2 - 2]
    write_csv(tmp_path / "a.csv", [(path, text), (path, "a")])
    options = {"speed_factors": factors, "augment": "tempo[factor=3]", "model": "jasper", "trim_silence": trim}
    clips, pipeline = opened(tmp_path / "a.csv", **options, **LOGMEL)
    for epoch in range(4):
        tight, loose = whole_batch(pipeline.for_epoch(clips, 0, epoch), pipeline, DRAWS).lengths.numpy()
        assert pipeline.spec.output_frames(tight) == len(text)
        assert loose < frames / 2.5
    assert notices().count("1 training clip would be too short") == 1


def test_slowest_clips_are_as_long_as_any_that_training_meets(tmp_path):
    csv = make_csv(tmp_path / "a.csv", 3)
    clips, pipeline = opened(csv, speed_factors=[1.1, 0.8], augment="tempo[factor=1:0.6]", **LOGMEL)
    slowest = pipeline.at_slowest(clips)
    assert whole_batch(slowest, pipeline).lengths.numpy().tolist() == slowest.frames.tolist()
    met = [whole_batch(pipeline.for_epoch(clips, 0, n), pipeline, Draws(0, n, 1.0, 0.0)).lengths for n in range(8)]
    assert np.max(met, axis=0).tolist() == slowest.frames.tolist()


def test_full_disk_is_announced_and_left_alone(tmp_path, monkeypatch, notices):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 3), tmp_path / "run", speed_factors="0.9,1.1", **LOGMEL)
    size = pipeline.cache.path.stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    whole_batch(pipeline.for_epoch(clips, 0, 0), pipeline)
    assert "Nothing more is stored" in notices()
    assert pipeline.cache.path.stat().st_size == size


def test_draws_depend_on_seed_epoch_and_clip_but_not_on_batches_readers_or_cache(tmp_path, monkeypatch):
    csv = make_csv(tmp_path / "a.csv", 5)
    options = {"augment": ["spec_augment[warp=50]", "reverb[p=0.5,delay=30~10]", "tempo[factor=1~0.1]"], **LOGMEL}
    clips, pipeline = opened(csv, **options)
    expected = rows_of(clips, pipeline, [np.arange(5)], DRAWS)
    monkeypatch.setattr("deepspeech_tf.data.read_ahead.usable_cores", lambda: 3)
    _, cached = opened(csv, feature_cache=tmp_path / "cache", **options)
    for _ in range(2):
        found = rows_of(clips, cached, [np.array([4, 0]), np.array([2]), np.array([3, 1])], DRAWS)
        assert all(np.array_equal(found[index], expected[index]) for index in range(5))
    for other in (DRAWS._replace(seed=2), DRAWS._replace(epoch=3)):
        found = rows_of(clips, cached, [np.arange(5)], other)
        assert not any(np.array_equal(found[index], expected[index]) for index in range(5))
    # Without draws, as for dev and test, nothing is augmented and the cache is unspoilt.
    assert np.array_equal(whole_batch(clips, cached).features, whole_batch(*opened(csv, **LOGMEL)).features)


def test_ranges_follow_the_clock_from_batch_to_batch(tmp_path):
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 1), augment="tempo[factor=1:0.5]")
    batches = pipeline.batches(clips, [np.arange(1)] * 3, Draws(0, 0, 0.5, 0.25))
    assert [int(batch.lengths[0]) for batch in batches] == [int(clips.frames[0] / f) for f in (0.75, 0.625, 0.5)]


@pytest.mark.parametrize(("feature_type", "served"), [("mfcc", False), ("logmel", True), ("spectrogram", True)])
def test_cache_serves_spectrogram_masks_unless_features_are_mfccs(tmp_path, reads, notices, feature_type, served):
    options = {"feature_cache": tmp_path / "cache", "feature_type": feature_type, "augment": "frequency_mask[p=0.5]"}
    clips, pipeline = opened(make_csv(tmp_path / "a.csv", 8), **options)
    plain = whole_batch(clips, pipeline)
    reads.clear()
    changed = int(np.any(whole_batch(clips, pipeline, DRAWS).features != plain.features, axis=(1, 2)).sum())
    assert 0 < changed < 8
    assert len(reads) == (0 if served else changed)
    assert notices().count("cannot serve the 50% of training clips that draw frequency_mask") == (not served)


@pytest.mark.slow
def test_batches_arrive_on_the_device_and_errors_still_name_the_clip(tmp_path):
    script = f"""
import os, numpy as np, pytest
from deepspeech_tf.backend import tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
from test_pipeline import UserError, opened, whole_batch
clips, pipeline = opened({str(make_csv(tmp_path / "a.csv", 2))!r})
first, second = pipeline.batches(clips, [np.arange(2)] * 2, device="/CPU:1")
assert second.features.backing_device.endswith("CPU:1")
assert np.array_equal(second.features, whole_batch(clips, pipeline).features)
os.remove(clips.samples[1].path)
with pytest.raises(UserError, match="no such file"):
    list(pipeline.batches(clips, [np.arange(2)] * 2, device="/CPU:1"))
"""
    result = run_script(script)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_program_ends_cleanly_while_a_batch_is_still_being_read(tmp_path):
    script = f"""
import time, numpy as np
from test_pipeline import opened
clips, pipeline = opened({str(make_csv(tmp_path / "a.csv", 2))!r})
load = pipeline.load
def slow_load(clips, indices, draws):
    for _ in range(300 if len(indices) == 1 else 0):
        time.sleep(0.01)
    return load(clips, indices, draws)
pipeline.load = slow_load
batches = pipeline.batches(clips, [np.arange(2), np.arange(1), *[np.arange(2)] * 8])
print(len(next(batches).lengths))
"""
    result = run_script(script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "2\n", "")


def test_readers_end_after_an_error():
    loaded = []

    def load(position):
        loaded.append(position)
        if position == 3:
            raise UserError("the fourth")
        return position

    before = set(threading.enumerate())
    items = read_ahead(load, 1000)
    assert [next(items) for _ in range(3)] == [0, 1, 2]
    readers = set(threading.enumerate()) - before
    with pytest.raises(UserError, match="the fourth"):
        next(items)
    del items
    gc.collect()
    for reader in readers:
        reader.join(30)
    assert readers and not any(reader.is_alive() for reader in readers)
    assert len(loaded) < 30


@pytest.mark.slow
def test_augmented_training_resumes_exactly_and_leaves_dev_alone(cli, tmp_path):
    csv = make_csv(tmp_path / "a.csv", 4)
    common = ("train", "--train_files", csv, *TINY, "--speed_factors", "0.9,1.1", "--checkpoint_dir")
    varied = ("--augment", "spec_augment", "volume[p=0.5,dbfs=-20~10]")
    assert cli(*common, tmp_path / "whole", "--epochs", 2, "--dev_files", csv, *varied).code == 0
    for folder, flags in (("parts", varied), ("parts", varied), ("plain", ())):
        assert cli(*common, tmp_path / folder, "--epochs", 1, *flags).code == 0
    whole, parts, plain = ([e["train_loss"] for e in events(tmp_path / name)] for name in ("whole", "parts", "plain"))
    assert whole == parts
    assert whole[0] != plain[0]
    tested = cli("evaluate", "--checkpoint_dir", tmp_path / "whole", "--load_evaluate", "last", "--test_files", csv)
    dev_loss = events(tmp_path / "whole")[-1]["dev_loss"]
    assert float(tested.out.split("loss: ")[1].split()[0]) == pytest.approx(dev_loss, rel=1e-5)
