"""The SavedModel: from audio samples to logits and text, with nothing but TensorFlow."""

import functools
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.original.contract import WINDOW_FRAMES, label_bytes
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.data import features
from deepspeech_tf.data.features import CONTEXT_FRAMES, LOWEST_HZ, NUM_COEFFICIENTS, NUM_MEL_CHANNELS
from deepspeech_tf.export.plan import SAVED_MODEL_STAMP, STAMP
from deepspeech_tf.export.usage import suits_old_clients
from deepspeech_tf.models.build import named_weights
from deepspeech_tf.models.layers import zero_padding

ALPHABET_ASSET = Path("assets.extra", "alphabet.txt")
_CHUNK_FRAMES = 16


def _features(samples: tf.Tensor, frames: tf.Tensor, spec: ModelSpec) -> tf.Tensor:
    """`features.extract`: samples [batch, samples] -> [batch, frames, size], with at least one frame."""
    options = spec.features
    samples = tf.pad(samples, [[0, 0], [0, tf.maximum(0, options.window_samples - tf.shape(samples)[1])]])
    if options.feature_type == "mfcc":
        values = _mfccs(samples, spec)
    else:
        windows = tf.signal.frame(samples, options.window_samples, options.hop_samples)
        magnitudes = tf.abs(tf.signal.rfft(windows * features.analysis_window(options), [features.fft_size(options)]))
        if options.feature_type == "logmel":
            values = tf.math.log(tf.square(magnitudes) @ features.mel_matrix(options) + features.LOGMEL_FLOOR)
        else:
            values = tf.math.log1p(magnitudes)
    values = tf.ensure_shape(values, [None, None, options.feature_size])
    if options.feature_normalization == "none":
        return values

    def mean(x: tf.Tensor) -> tf.Tensor:  # in float64, as a constant band would magnify its rounding error
        total = tf.reduce_sum(tf.cast(zero_padding(x, frames), tf.float64), axis=1, keepdims=True)
        if options.feature_normalization == "all":
            total = tf.reduce_mean(total, axis=2, keepdims=True)
        return tf.cast(total / tf.cast(tf.maximum(frames, 1), tf.float64)[:, None, None], tf.float32)

    values -= mean(values)
    return values / tf.maximum(tf.sqrt(mean(tf.square(values))), features.LEAST_DEVIATION)


def _mfccs(samples: tf.Tensor, spec: ModelSpec) -> tf.Tensor:
    window, rate = spec.features.window_samples, spec.features.audio_sample_rate
    # The op takes [samples, channels], and keeps the channels apart.
    spectrogram = tf.raw_ops.AudioSpectrogram(
        input=tf.transpose(samples),
        window_size=window,
        stride=spec.features.hop_samples,
        magnitude_squared=True,
    )
    return tf.raw_ops.Mfcc(
        spectrogram=spectrogram,
        sample_rate=rate,
        lower_frequency_limit=LOWEST_HZ,
        upper_frequency_limit=rate / 2,
        filterbank_channel_count=NUM_MEL_CHANNELS,
        dct_coefficient_count=NUM_COEFFICIENTS,
    )


def _logits(model: keras.Model, values: tf.Tensor, frames: tf.Tensor, spec: ModelSpec) -> tf.Tensor:
    """values [batch, frames, size] -> [batch, output frames, classes].

    An unrolled recurrent layer is plain ops on every machine. The training kernels are cuDNN or carry a custom
    gradient, and neither belongs in a file that must load anywhere.
    """
    if spec.model.model == "deepspeech1":
        return _streamed(model, values, frames, spec.model.n_hidden)
    if spec.model.model == "deepspeech2":
        for layer in model.recurrent:
            layer.directions = [
                functools.partial(_in_chunks, part) for part in layer.parts.values() if part is not layer.norm
            ]
    return tf.transpose(model(values, frames), [1, 0, 2])


def _in_chunks(layer: keras.layers.Layer, inputs: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor]:
    """Stands in for a recurrent layer's call: inputs [frames, batch, size] -> outputs [frames, batch, units]."""
    frames, batch, size = tf.shape(inputs)[0], tf.shape(inputs)[1], layer.kernel.shape[0]
    padded = tf.pad(inputs, [[0, -frames % _CHUNK_FRAMES], [0, 0], [0, 0]])

    def step(previous: tuple[tf.Tensor, ...], chunk: tf.Tensor) -> tuple[tf.Tensor, ...]:
        results = layer(chunk, state=list(previous[1:]), unroll=True)
        return tuple(tf.reshape(new, tf.shape(old)) for new, old in zip(results, previous, strict=True))

    first = (tf.zeros([_CHUNK_FRAMES, batch, layer.units]), *[tf.zeros([batch, layer.units])] * layer.STATES)
    chunks = tf.scan(step, tf.reshape(padded, [-1, _CHUNK_FRAMES, batch, size]), first)[0]
    return (tf.reshape(chunks, [-1, batch, layer.units])[:frames],)


def _streamed(model: keras.Model, values: tf.Tensor, frames: tf.Tensor, width: int) -> tf.Tensor:
    batch, longest = tf.shape(values)[0], tf.shape(values)[1]
    edges = [CONTEXT_FRAMES, CONTEXT_FRAMES + -longest % _CHUNK_FRAMES]
    padded = tf.pad(tf.transpose(zero_padding(values, frames), [1, 0, 2]), [edges, [0, 0], [0, 0]])

    def step(previous: tuple[tf.Tensor, ...], start: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shifts = [padded[start + shift : start + shift + _CHUNK_FRAMES] for shift in range(WINDOW_FRAMES)]
        windows = tf.ensure_shape(tf.concat(shifts, axis=2), [_CHUNK_FRAMES, None, model.window_size])
        results = model.stream(windows, *previous[1:], unroll=True)
        return tuple(tf.reshape(new, tf.shape(old)) for new, old in zip(results, previous, strict=True))

    classes, state = model.layers[-1].units, tf.zeros([batch, width])
    first = (tf.zeros([_CHUNK_FRAMES, batch, classes]), state, state)
    chunks, _, _ = tf.scan(step, tf.range(0, longest, _CHUNK_FRAMES), first)
    return tf.transpose(tf.reshape(chunks, [-1, batch, classes])[:longest], [1, 0, 2])


def _greedy_text(logits: tf.Tensor, frames: tf.Tensor, spec: ModelSpec) -> tf.Tensor:
    """logits [batch, frames, classes] -> UTF-8 strings [batch]."""
    blank = spec.alphabet.blank
    path = tf.argmax(logits, axis=2)
    previous = tf.pad(path, [[0, 0], [1, 0]], constant_values=blank)[:, :-1]
    emitted = tf.sequence_mask(frames, tf.shape(path)[1]) & (path != previous)
    spelt = tf.gather([*label_bytes(spec.alphabet), b""], tf.where(emitted, path, blank))
    # In bytes mode a model can spell what is not UTF-8. That becomes U+FFFD.
    text = tf.strings.unicode_transcode(tf.strings.reduce_join(spelt, axis=1), "UTF-8", "UTF-8")
    return tf.strings.strip(tf.strings.regex_replace(text, " +", " "))


def write_saved_model(folder: Path, model: keras.Model, spec: ModelSpec) -> None:
    """Call it under `native.plain_ops`. It uses `model` up, which must serve nothing else afterwards."""
    root, options = tf.Module(), spec.features

    def run(samples: tf.Tensor, lengths: tf.Tensor) -> dict[str, tf.Tensor]:
        lengths = tf.minimum(lengths, tf.shape(samples)[1])
        frames = tf.maximum(0, 1 + (lengths - options.window_samples) // options.hop_samples)
        logits = _logits(model, _features(samples, frames, spec), frames, spec)
        frames = spec.output_frames(frames)
        return {"logits": logits, "frames": frames, "text": _greedy_text(logits, frames, spec)}

    def run_one(samples: tf.Tensor) -> dict[str, tf.Tensor]:
        result = root.batch(samples[None], tf.shape(samples))
        return {"logits": result["logits"][0, : result["frames"][0]], "text": result["text"][0]}

    def describe() -> dict[str, tf.Tensor]:
        stride = spec.model.output_stride
        return {
            "alphabet": tf.constant(label_bytes(spec.alphabet)),
            "sample_rate": tf.constant(options.audio_sample_rate),
            "frame_step_ms": tf.constant(options.feature_win_step * stride),
            **({} if suits_old_clients(spec) else {"stride": tf.constant(stride)}),
        }

    one_clip = [tf.TensorSpec([None], tf.float32, "samples")]
    many_clips = [
        tf.TensorSpec([None, None], tf.float32, "samples"),
        tf.TensorSpec([None], tf.int32, "lengths"),
    ]
    root.weights = named_weights(model)
    root.transcribe = tf.function(run_one, input_signature=one_clip, autograph=False)
    root.batch = tf.function(run, input_signature=many_clips, autograph=False)
    root.metadata = tf.function(describe, input_signature=[], autograph=False)
    signatures = {"serving_default": root.transcribe, "batch": root.batch, "metadata": root.metadata}
    tf.saved_model.save(root, str(folder), signatures)
    files.write_text(folder / SAVED_MODEL_STAMP, f"{STAMP.decode()}\n")
    if not spec.alphabet.bytes_mode:
        files.write_text(folder / ALPHABET_ASSET, spec.alphabet.to_text())
