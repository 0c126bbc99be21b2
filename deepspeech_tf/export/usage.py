"""Who can run an export, in words and in a few lines of Python."""

from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.models import describe_network

_TFLITE = """\
import soundfile, tensorflow as tf

samples, rate = soundfile.read("clip.wav", dtype="float32")  # mono
result = tf.lite.Interpreter({path!r}).get_signature_runner()(samples=samples)
assert rate == result["sample_rate"]
labels, best = [*result["alphabet"], b""], result["logits"].argmax(axis=1)
print(b"".join(labels[n] for n, last in zip(best, [-1, *best]) if n != last).decode(errors="replace"))"""

_SAVED_MODEL = """\
import soundfile, tensorflow as tf

samples, rate = soundfile.read("clip.wav", dtype="float32")  # mono
model = tf.saved_model.load({path!r})
assert rate == model.metadata()["sample_rate"]
print(model.transcribe(samples)["text"].numpy().decode())"""


def suits_old_clients(spec: ModelSpec) -> bool:
    features = spec.features
    return (spec.model.model, features.feature_type, features.feature_normalization) == ("deepspeech1", "mfcc", "none")


def describe_features(spec: ModelSpec) -> str:
    features = spec.features
    kind = {"mfcc": "MFCCs", "logmel": "log-mel bands", "spectrogram": "spectrogram bins"}[features.feature_type]
    return f"{features.feature_size} {kind}{', normalised over each clip' * (features.feature_normalization != 'none')}"


def old_clients_notice(spec: ModelSpec) -> str:
    return (
        f"DeepSpeech's and Coqui's clients cannot load this model ({describe_network(spec.model)}, on "
        f"{describe_features(spec)}). They load only --model deepspeech1 on plain MFCCs. "
        "This one's export takes a whole clip at a time, in TensorFlow or TensorFlow Lite."
    )


def example(path: str, tflite: bool) -> str:
    """A program that prints the text of clip.wav, as an indented block."""
    program = (_TFLITE if tflite else _SAVED_MODEL).format(path=path)
    return "\n".join(f"    {line}".rstrip() for line in program.splitlines())
