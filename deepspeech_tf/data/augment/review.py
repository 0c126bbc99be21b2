"""Before training: stop on a wrong augmentation, warn of a senseless one, and say what will be applied."""

from collections.abc import Iterator

from deepspeech_tf.config.augmentation import AugmentationOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.console import log
from deepspeech_tf.data.augment.chain import Augmenter
from deepspeech_tf.data.augment.context import FEATURES, SIGNAL, SPECTROGRAM
from deepspeech_tf.data.augment.syntax import Augmentation
from deepspeech_tf.data.augment.waveform import LOWEST_BITRATE


def check(options: AugmentationOptions, features: FeatureOptions) -> None:
    augmenter = Augmenter(options, features)
    for sounds in augmenter.sounds.values():
        sounds.check()
    for each in augmenter.augmentations:
        for doubt in _doubts(each, features):
            log.warning("--augment %s: %s", each.name, doubt)
    if options.speed_factors and not augmenter.factors:
        log.warning("--speed_factors has no effect without a factor other than 1. Try 0.9,1,1.1.")
    applied = [str(each) for each in augmenter.augmentations if each.chance]
    if augmenter.factors:
        applied.insert(0, "speeds " + ", ".join(f"{factor:g}" for factor in augmenter.factors))
    if applied:
        log.info("Training clips are augmented with %s.", "; then ".join(applied))


def _doubts(each: Augmentation, features: FeatureOptions) -> Iterator[str]:
    name, most = each.name, {key: value.highest for key, value in each.ranges.items()}
    if not each.chance:
        yield "it has no effect with p=0."
    elif name in ("add", "multiply"):
        stddev = max(most["stddev"], -each.ranges["stddev"].lowest)
        normalized = each.domain == FEATURES and features.feature_normalization != "none"
        if stddev >= 1 and (normalized or each.domain == SIGNAL):
            scale = "normalised features, whose deviation is 1" if normalized else "samples, which lie within 1"
            yield f"stddev {stddev:g} drowns {scale}. Try stddev={0.1 if normalized or name == 'multiply' else 0.005}."
    elif name == "dropout" and most["rate"] > 0.5:
        yield f"it zeroes up to {most['rate']:.0%} of the values. DeepSpeech kept that share, by mistake."
    elif name == "codec" and each.ranges["bitrate"].lowest < LOWEST_BITRATE:
        yield f"a bitrate under {LOWEST_BITRATE} is raised to that, the lowest that Opus is made for."
    elif name == "resample" and each.ranges["rate"].lowest >= features.audio_sample_rate:
        yield f"it has no effect unless rate is below --audio_sample_rate ({features.audio_sample_rate})."
    elif name == "warp" and not (most["nt"] and most["nf"] and (most["wt"] or most["wf"])):
        yield "it has no effect unless nt, nf and one of wt and wf are above 0."
    elif name == "tempo" and 0 < most["max_time"] < 1000:
        yield f"max_time is in ms, so {most['max_time']:g} squeezes nearly every clip. Try max_time=15000."
    elif name == "frequency_mask":
        bands = features.extractor.fft_size // 2 + 1 if each.stage(features) == SPECTROGRAM else features.extractor.size
        if most["n"] * most["size"] >= bands:
            yield f"its masks can hide all {bands} bands. Lower n or size."
    elif name == "spec_augment":
        if most["freq_masks"] and most["freq_width"] >= features.extractor.size:
            yield f"one mask can hide nearly all {features.extractor.size} bands. Lower freq_width."
        if (most["time_masks"] or most["time_masks_per_second"]) and 0 < most[
            "time_width"
        ] < features.extractor.step_ms:
            yield f"time_width is in ms, and {most['time_width']:g} is less than a frame, so no time is masked."
        if 0 < most["warp"] < features.extractor.step_ms:
            yield f"warp is in ms, and {most['warp']:g} is less than a frame, so nothing is warped."
