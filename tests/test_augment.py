import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from corpora import demo_rows
from deepspeech_tf.backend import tf
from deepspeech_tf.config.augmentation import AugmentationOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.data.audio.reading import read_audio
from deepspeech_tf.data.augment import Augmenter, speed
from deepspeech_tf.data.augment.context import Context
from deepspeech_tf.data.augment.kinds import DOMAINS, KINDS
from deepspeech_tf.data.silence import tensorflow_io
from helpers import DATA

SPEECH = read_audio(demo_rows(1)[0][0], 16000).samples
MFCC = FeatureOptions()
LOGMEL = FeatureOptions(feature_type="logmel", feature_normalization="band", feature_win_len=20, feature_win_step=10)
POWER = MFCC.extractor.magnitudes(SPEECH).astype(np.float32) ** 2


def applied(text, values, options=MFCC, seed=0):
    """One augmentation on values of its own domain."""
    augmenter = Augmenter(AugmentationOptions((text,)), options)
    (each,), random = augmenter.augmentations, np.random.default_rng(seed)
    drawn = {key: value.draw(0, random) for key, value in each.ranges.items()}
    drawn |= {"source": augmenter.sounds[each.source]} if each.source else {}
    return each.kind.function(values.copy(), Context(each.stage(options), options, 1, random), **drawn)


def tone(hz, seconds=1.0):
    return (0.3 * np.sin(2 * np.pi * hz * np.arange(int(16000 * seconds)) / 16000)).astype(np.float32)


def level(samples, hz):
    return np.abs(np.fft.rfft(samples))[round(hz * len(samples) / 16000)] * 2 / len(samples)


def test_volume_sets_the_peak_and_clips():
    assert np.abs(applied("volume[dbfs=-16.9897]", SPEECH)).max() == pytest.approx(0.1)
    assert np.abs(applied("volume", SPEECH)).max() == pytest.approx(1)
    assert np.abs(applied("volume[dbfs=20]", SPEECH)).max() == 1


def test_overlay_lies_snr_below_the_clip_throughout_and_keeps_its_peak(tmp_path):
    soundfile.write(tmp_path / "hum.wav", tone(2000, 0.1) / 7, 16000)
    (tmp_path / "noise.csv").write_text("wav_filename\nhum.wav\n")
    mixed = applied(f"overlay[source={tmp_path / 'noise.csv'},snr=20]", tone(300))
    for half in np.split(mixed, 2):
        assert level(half, 2000) / level(half, 300) == pytest.approx(0.1, rel=0.03)
    assert np.abs(mixed).max() == pytest.approx(0.3, rel=1e-3)


def test_reverb_is_the_dry_clip_and_five_feedback_combs():
    expected = SPEECH[:8000].astype(float)
    for prime in (17, 19, 23, 29, 31):
        feedback = np.r_[1, np.zeros(int(320 * prime / 17) - 1), -(10 ** (-3 / 20))]
        expected += signal.lfilter([1], feedback, SPEECH[:8000])
    expected *= np.abs(SPEECH[:8000]).max() / np.abs(expected).max()
    np.testing.assert_allclose(applied("reverb[decay=3]", SPEECH[:8000]), expected, atol=1e-5)


def test_resample_removes_what_the_rate_cannot_hold():
    narrow = applied("resample", tone(1000) + tone(6000))
    assert (level(narrow, 1000), level(narrow, 6000)) == pytest.approx((0.3, 0), abs=1e-3)


@pytest.mark.parametrize("rate", [16000, 22050])
def test_codec_keeps_time_and_loses_more_at_a_lower_bitrate(rate):
    speech, options = (
        read_audio(demo_rows(1)[0][0], rate).samples,
        FeatureOptions(audio_sample_rate=rate, feature_win_len=20),
    )
    low, high = (np.std(applied(f"codec[bitrate={bits}]", speech, options) - speech) for bits in (6000, 64000))
    assert 0 < high < min(low / 2, speech.std() / 4)


@pytest.mark.parametrize("factor", [0.7, 1.1])
def test_tempo_and_pitch_equal_tensorflows_resize(factor):
    def resized(frames, bins):
        return tf.image.resize(POWER[..., None], (frames, bins))[..., 0].numpy()

    close = {"rtol": 1e-3, "atol": 1e-4 * POWER.max()}
    expected = resized(int(len(POWER) / factor), 257)
    np.testing.assert_allclose(applied(f"tempo[factor={factor}]", POWER), expected, **close)
    expected = np.pad(resized(len(POWER), int(257 * factor)), ((0, 0), (0, 257)))[:, :257]
    np.testing.assert_allclose(applied(f"pitch[pitch={factor}]", POWER), expected, **close)


def test_tempo_keeps_to_max_time():
    assert len(applied("tempo[factor=0.5,max_time=1000]", POWER)) == 50


@pytest.mark.parametrize("feature_type", ["logmel", "spectrogram"])
def test_pitch_of_cached_features_moves_a_tone_where_a_higher_tone_lies(feature_type):
    options = FeatureOptions(feature_type=feature_type)
    low, high = (options.extractor(tone(hz)) for hz in (2000, 2500))
    assert applied("pitch[pitch=1.25]", low, options)[5].argmax() == high[5].argmax() != low[5].argmax()


def test_warp_shifts_by_its_deviation_and_pins_the_edges():
    ramp = np.repeat(np.arange(201, dtype=np.float32)[:, None], 21, axis=1)
    shifts = np.array([applied("warp[wt=0.2]", ramp, seed=seed) - ramp for seed in range(150)])
    assert shifts[:, 100, 10].std() == pytest.approx(0.2 * 201 / 4, rel=0.15)
    assert max(np.abs(shifts[:, [0, -1]]).max(), np.abs(shifts[:, :, [0, -1]]).max()) < 1e-3
    np.testing.assert_allclose(applied("warp[wt=0,wf=0.5]", ramp), ramp, atol=1e-3)


def test_frequency_mask_zeroes_bins_anywhere():
    masks = [applied("frequency_mask[n=1,size=4]", np.ones((3, 9)), seed=seed) == 0 for seed in range(60)]
    assert {tuple(np.flatnonzero(mask[0])) for mask in masks} == {tuple(range(n, n + 4)) for n in range(6)}
    assert all((mask == mask[0]).all() for mask in masks)


@pytest.mark.parametrize(
    ("domain", "shape", "steps"), [("signal", 9000, 1600), *((d, (50, 26), 5) for d in DOMAINS[1:])]
)
def test_time_mask_zeroes_time_in_every_domain(domain, shape, steps):
    masked = applied(f"time_mask[domain={domain},n=1,size=100]", np.ones(shape))
    zeroed = np.flatnonzero(~masked.reshape(len(masked), -1).any(axis=1))
    assert zeroed.tolist() == list(range(zeroed[0], zeroed[0] + steps))
    assert masked.mean() == pytest.approx(1 - steps / len(masked))


def test_dropout_zeroes_its_rate_and_noise_has_its_deviation():
    threes = np.full((400, 100), 3, np.float32)
    assert (applied("dropout", threes) == 0).mean() == pytest.approx(0.05, abs=0.005)
    for text, deviation in (("add[stddev=0.5]", 0.5), ("multiply[stddev=0.5]", 1.5)):
        noisy = applied(text, threes)
        assert (noisy.mean(), noisy.std()) == pytest.approx((3, deviation), abs=0.03)


@pytest.mark.parametrize("axis", ["time", "freq"])
def test_spec_augment_masks_have_the_widths_of_tensorflow_ios(axis):
    pytest.importorskip("tensorflow_io")
    ones, mask = np.ones((40, 20), np.float32), getattr(tensorflow_io().audio, f"{axis}_mask")
    text = f"spec_augment[freq_masks={int(axis == 'freq')},freq_width=5,time_masks={int(axis == 'time')},time_width=50]"
    tf.random.set_seed(0)
    ours = {applied(text, ones, LOGMEL, seed).sum() for seed in range(60)}
    assert ours == {mask(ones, 6).numpy().sum() for _ in range(60)}  # its limit is exclusive
    assert len(ours) == 6


def test_spec_augment_hides_a_like_share_of_short_and_long_clips():
    def hidden(text, frames):
        ones = np.ones((frames, 2), np.float32)
        return [1 - applied(f"spec_augment[freq_masks=0,{text}]", ones, LOGMEL, seed).mean() for seed in range(300)]

    for frames in (150, 1500):
        assert np.mean(hidden("time_masks_per_second=1,time_width=200", frames)) == pytest.approx(0.095, abs=0.012)
    assert max(hidden("time_masks=1,time_width=5000,time_share=0.1", 100)) == pytest.approx(0.1)


def test_spec_augment_warps_within_its_reach_and_keeps_the_order():
    ramp = np.arange(200, dtype=np.float32)[:, None]
    warped = np.array([applied("spec_augment[freq_masks=0,time_masks=0,warp=100]", ramp, LOGMEL, n) for n in range(50)])
    assert 8 < np.abs(warped - ramp).max() <= 10
    assert (np.diff(warped, axis=1) > 0).all()


@pytest.mark.parametrize("text", ["spec_augment", "frequency_mask", "time_mask"])
def test_masks_on_unnormalised_bands_are_not_loud(text):
    options = FeatureOptions(feature_type="logmel")
    quiet = options.extractor(SPEECH / 1000)
    masked = applied(text, quiet, options)
    assert masked.max() <= quiet.max() < 0
    assert not np.array_equal(masked, quiet)


def test_augmentations_with_one_chance_hit_clips_independently():
    augmenter = Augmenter(AugmentationOptions(("tempo[p=0.5,factor=2]", "add[p=0.5]")), LOGMEL)
    results = [augmenter.draw(0, 0, index, 0, 1).finish(np.zeros((8, 2), np.float32)) for index in range(600)]
    _, counts = np.unique([(len(each), each.any()) for each in results], axis=0, return_counts=True)
    assert counts / 600 == pytest.approx([0.25] * 4, abs=0.05)


def test_speed_moves_the_pitch():
    faster = speed.played_at(tone(1000), 1.1, LOGMEL)
    assert np.abs(np.fft.rfft(faster, 16000)).argmax() == 1100


@settings(max_examples=60)
@given(st.integers(1, 9000), st.floats(0.5, 2), st.sampled_from([MFCC, LOGMEL]))
def test_speed_gives_exactly_the_frames_foretold(extra_samples, factor, options):
    samples = SPEECH[: options.window_samples + extra_samples]
    foretold = speed.frames_at(np.array([options.extractor.count_frames(len(samples))]), factor, options)
    assert options.extractor.count_frames(len(speed.played_at(samples, factor, options))) == foretold[0]


@st.composite
def augmentations(draw):
    """Any that the parser accepts, with settings at their defaults, their limits or in between."""
    name = draw(st.sampled_from(list(KINDS)))
    kind = KINDS[name]
    given = [f"source={DATA / 'en' / 'dev.csv'}"] * kind.takes_source
    given += [f"domain={draw(st.sampled_from(DOMAINS))}"] * kind.takes_domain
    for key, each in kind.parameters.items():
        numbers = (st.integers if each.whole else st.floats)(each.lowest, each.highest)
        given += [f"{key}={draw(st.sampled_from([each.default, each.lowest, each.highest]) | numbers)}"]
    return f"{name}[{','.join(given)}]"


@settings(max_examples=250)
@given(
    st.lists(augmentations(), min_size=1, max_size=3),
    st.sampled_from([MFCC, LOGMEL, FeatureOptions(feature_type="spectrogram", audio_sample_rate=8000)]),
    st.sampled_from([1, 2, 30]),
    st.sampled_from([0, 1]),
)
def test_any_chain_gives_finite_features_that_fit_the_text_and_repeat(texts, options, frames, loudness):
    samples = SPEECH[4000:][: options.extractor.samples_for(frames)] * loudness
    samples.flags.writeable = False
    augmenter, needed = Augmenter(AugmentationOptions(tuple(texts)), options), (frames + 1) // 2
    first, second = (
        chain.finish(chain.extract(samples)) for chain in (augmenter.draw(1, 2, 3, 0.5, needed) for _ in range(2))
    )
    assert (first.dtype, first.shape[1]) == (np.float32, options.extractor.size)
    assert needed <= len(first) <= frames * augmenter.longest_stretch + 1e-6
    assert np.isfinite(first).all()
    assert np.array_equal(first, second)
