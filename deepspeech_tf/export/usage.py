"""Who can run an export, in words and in a few lines of Python."""

from deepspeech_tf.checkpoints.stored import ModelSpec

_READ_CLIP = """\
with av.open("clip.wav") as clip:  # any format, rate and number of channels
    resampler = av.AudioResampler("fltp", rate=rate)
    frames = [part for frame in [*clip.decode(audio=0), None] for part in resampler.resample(frame)]
samples = numpy.hstack([frame.to_ndarray() for frame in frames]).mean(axis=0)"""

_TFLITE = """\
import av, numpy  # pip install av numpy ai-edge-litert
from ai_edge_litert.interpreter import Interpreter

model = Interpreter({path!r}).get_signature_runner()
rate = int(model(samples=numpy.zeros(1, "float32"))["sample_rate"])
{read_clip}
result = model(samples=samples)
labels, best = [*result["alphabet"], b""], result["logits"].argmax(axis=1)
print(b"".join(labels[n] for n, last in zip(best, [-1, *best]) if n != last).decode(errors="replace"))"""

_SAVED_MODEL = """\
import av, numpy, tensorflow as tf

model = tf.saved_model.load({path!r})
rate = int(model.metadata()["sample_rate"])
{read_clip}
print(model.transcribe(samples)["text"].numpy().decode())"""


def suits_old_clients(spec: ModelSpec) -> bool:
    return spec.family.is_original and spec.extractor.is_original and spec.features.feature_normalization == "none"


def old_clients_notice(spec: ModelSpec) -> str:
    return (
        f"DeepSpeech's and Coqui's clients cannot load this model ({spec.family.describe()}, on "
        f"{spec.extractor.describe()}). They load only --model deepspeech1 on plain MFCCs. "
        "This one's export takes a whole clip at a time."
    )


def example(path: str, tflite: bool) -> str:
    """A program that prints the text of clip.wav, as an indented block."""
    program = (_TFLITE if tflite else _SAVED_MODEL).format(path=path, read_clip=_READ_CLIP)
    return "\n".join(f"    {line}".rstrip() for line in program.splitlines())
