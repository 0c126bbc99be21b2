"""Running an export's network, on onnxruntime and without TensorFlow."""

from collections.abc import Iterator, Sequence

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.checkpoints import exported
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.check import frames_needed
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.devices.machine import usable_cores
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.evaluation import Evaluator
from deepspeech_tf.inference.logits import Runner

_HEEDED = ("device", "intra_op_parallelism_threads")


class OnnxRunner(Runner):
    """On the CPU, a clip at a time, since the file takes no lengths."""

    def __init__(self, export: exported.Export, options: DeviceOptions) -> None:
        if options.device == "gpu" or options.gpus:
            raise UserError(
                f"An export runs on the CPU. Leave out --{'gpus' if options.gpus else 'device gpu'}, or name the run "
                "that it was exported from."
            )
        typed = [name for name, value in vars(options).items() if value != getattr(DeviceOptions, name)]
        if idle := [f"--{name}" for name in typed if name not in _HEEDED and not console.is_recipe_flag(name)]:
            log.warning("No effect on an export: %s.", ", ".join(idle))
        threads = options.intra_op_parallelism_threads or usable_cores()
        self.spec, self._export, self._session = export.spec, export, export.session(threads)
        log.info("Using onnxruntime on the CPU, with %s.", count(threads, "thread"))

    def batch_logits(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self.clip_logits(samples) for samples in clips]

    def clip_logits(self, samples: np.ndarray) -> np.ndarray:
        logits = exported.logits(self._session, samples)
        if not np.isfinite(logits).all():
            raise UserError(f"The outputs of {self._export.description} are not numbers. Copy or export it again.")
        return logits if self.spec.extractor.count_frames(len(samples)) else logits[:0]  # the file pads such a clip


class OnnxEvaluator(Evaluator):
    def __init__(self, runner: OnnxRunner, trim_silence: bool = False) -> None:
        self._runner, self._trim = runner, None
        if trim_silence:
            from deepspeech_tf.data.silence import SilenceTrimmer  # which does need TensorFlow

            self._trim = SilenceTrimmer(runner.spec.features.audio_sample_rate)

    def logits(self, clips: ClipSet, batch_size: int) -> Iterator[tuple[int, np.ndarray, float]]:
        spec = self._runner.spec
        for index, sample in enumerate(console.progress(clips.samples, f"Scoring {clips.name}", len(clips))):
            samples = sample.read(spec.features.audio_sample_rate).samples
            labels = spec.alphabet.encode(sample.transcript)
            if self._trim:
                samples = self._trim(samples, spec.extractor.samples_for(spec.input_frames(frames_needed(labels))))
            logits = self._runner.clip_logits(samples)
            yield index, logits, ctc_loss(logits, labels)


def ctc_loss(logits: np.ndarray, labels: Sequence[int]) -> float:
    """Of one clip's logits [frames, classes], in nats. It is infinite if the labels do not fit the frames."""
    states = np.full(2 * len(labels) + 1, logits.shape[1] - 1)  # blank, label, blank, ...
    states[1::2] = labels
    skip = np.where(states[2:] != states[:-2], 0, -np.inf)  # a path may jump the blank between different labels
    forward = np.full(len(states), -np.inf)
    forward[0] = 0
    for frame, total in zip(logits, np.logaddexp.reduce(logits, axis=1, dtype=np.float64), strict=True):
        arriving = forward.copy()
        arriving[1:] = np.logaddexp(arriving[1:], forward[:-1])
        arriving[2:] = np.logaddexp(arriving[2:], forward[:-2] + skip)
        forward = arriving + frame[states] - total
    return max(0.0, -float(np.logaddexp.reduce(forward[-2:])))
