"""The SavedModel: from audio samples to logits and text, with nothing but TensorFlow."""

from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.contract import NUM_INPUTS, WINDOW_FRAMES, label_bytes
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.export.plan import SAVED_MODEL_STAMP, STAMP
from deepspeech_tf.features import CONTEXT_FRAMES, LOWEST_HZ, NUM_COEFFICIENTS, NUM_MEL_CHANNELS
from deepspeech_tf.models.build import named_weights

_CHUNK_FRAMES = 16


def _mfccs(samples: tf.Tensor, spec: ModelSpec) -> tf.Tensor:
    """samples [batch, samples] -> [batch, frames, coefficients], with at least one frame."""
    window, rate = spec.features.window_samples, spec.features.audio_sample_rate
    samples = tf.pad(samples, [[0, 0], [0, tf.maximum(0, window - tf.shape(samples)[1])]])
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


def _logits(model: keras.Model, mfccs: tf.Tensor, frames: tf.Tensor, width: int) -> tf.Tensor:
    """mfccs [batch, frames, coefficients] -> [batch, frames, classes].

    The unrolled LSTM is plain ops on every machine. The training kernels are cuDNN or carry a custom
    gradient, and neither belongs in a file that must load anywhere.
    """
    batch, longest = tf.shape(mfccs)[0], tf.shape(mfccs)[1]
    mfccs = tf.where(tf.sequence_mask(frames, longest)[:, :, None], mfccs, 0.0)
    edges = [CONTEXT_FRAMES, CONTEXT_FRAMES + -longest % _CHUNK_FRAMES]
    padded = tf.pad(tf.transpose(mfccs, [1, 0, 2]), [edges, [0, 0], [0, 0]])

    def step(previous: tuple[tf.Tensor, ...], start: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shifts = [padded[start + shift : start + shift + _CHUNK_FRAMES] for shift in range(WINDOW_FRAMES)]
        windows = tf.ensure_shape(tf.concat(shifts, axis=2), [_CHUNK_FRAMES, None, NUM_INPUTS])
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
    root, features = tf.Module(), spec.features

    def run(samples: tf.Tensor, lengths: tf.Tensor) -> dict[str, tf.Tensor]:
        lengths = tf.minimum(lengths, tf.shape(samples)[1])
        frames = tf.maximum(0, 1 + (lengths - features.window_samples) // features.hop_samples)
        logits = _logits(model, _mfccs(samples, spec), frames, spec.model.n_hidden)
        return {"logits": logits, "frames": frames, "text": _greedy_text(logits, frames, spec)}

    def run_one(samples: tf.Tensor) -> dict[str, tf.Tensor]:
        result = root.batch(samples[None], tf.shape(samples))
        return {"logits": result["logits"][0, : result["frames"][0]], "text": result["text"][0]}

    def describe() -> dict[str, tf.Tensor]:
        return {
            "alphabet": tf.constant(label_bytes(spec.alphabet)),
            "sample_rate": tf.constant(features.audio_sample_rate),
            "frame_step_ms": tf.constant(features.feature_win_step),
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
        files.write_text(folder / "assets.extra" / "alphabet.txt", spec.alphabet.to_text())
