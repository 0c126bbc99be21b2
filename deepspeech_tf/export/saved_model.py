"""The SavedModel: from audio samples to logits and text, with nothing but TensorFlow."""

from pathlib import Path

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.original.contract import label_bytes
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.export.plan import SAVED_MODEL_STAMP, STAMP
from deepspeech_tf.export.usage import suits_old_clients
from deepspeech_tf.models.build import named_weights

ALPHABET_ASSET = Path("assets.extra", "alphabet.txt")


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


def write_saved_model(folder: Path, network: keras.Model, spec: ModelSpec) -> None:
    """Call it under `native.plain_ops`."""
    root, options = tf.Module(), spec.features

    def run(samples: tf.Tensor, lengths: tf.Tensor) -> dict[str, tf.Tensor]:
        logits, frames = network(spec.extractor.graph(samples, tf.minimum(lengths, tf.shape(samples)[1])))
        return {"logits": logits, "frames": frames, "text": _greedy_text(logits, frames, spec)}

    def run_one(samples: tf.Tensor) -> dict[str, tf.Tensor]:
        result = root.batch(samples[None], tf.shape(samples))
        return {"logits": result["logits"][0, : result["frames"][0]], "text": result["text"][0]}

    def describe() -> dict[str, tf.Tensor]:
        stride = spec.family.output_stride
        return {
            "alphabet": tf.constant(label_bytes(spec.alphabet)),
            "sample_rate": tf.constant(options.audio_sample_rate),
            "frame_step_ms": tf.constant(spec.frame_step_ms),
            **({} if suits_old_clients(spec) else {"stride": tf.constant(stride)}),
        }

    one_clip = [tf.TensorSpec([None], tf.float32, "samples")]
    many_clips = [
        tf.TensorSpec([None, None], tf.float32, "samples"),
        tf.TensorSpec([None], tf.int32, "lengths"),
    ]
    root.weights = named_weights(network)
    root.transcribe = tf.function(run_one, input_signature=one_clip, autograph=False)
    root.batch = tf.function(run, input_signature=many_clips, autograph=False)
    root.metadata = tf.function(describe, input_signature=[], autograph=False)
    signatures = {"serving_default": root.transcribe, "batch": root.batch, "metadata": root.metadata}
    tf.saved_model.save(root, str(folder), signatures)
    (folder / SAVED_MODEL_STAMP).parent.mkdir()
    (folder / SAVED_MODEL_STAMP).write_bytes(STAMP + b"\n")
    if not spec.alphabet.bytes_mode:
        (folder / ALPHABET_ASSET).write_bytes(spec.alphabet.to_text().encode())
