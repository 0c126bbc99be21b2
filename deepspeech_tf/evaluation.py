"""A model and a set of clips -> loss, WER and CER."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from deepspeech_tf import batching, console, scoring
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.config.schema import TestOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.ctc import ctc_loss
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.manifests.corpus import ClipSet
from deepspeech_tf.memory import out_of_memory_explained
from deepspeech_tf.pipeline import BATCH_SPEC, Batch, Pipeline
from deepspeech_tf.scoring import Evaluation


class Evaluator:
    def __init__(self, model: keras.Model, strategy: Any, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

        def forward(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
            logits = model(batch.features, batch.lengths)
            return logits, ctc_loss(logits, batch.lengths, batch.labels, batch.label_lengths)

        self._forward = tf.function(
            lambda batch: strategy.run(forward, (batch,)), input_signature=[BATCH_SPEC], autograph=False
        )

    def evaluate(
        self,
        clips: ClipSet,
        batch_size: int,
        decoder: Decoder,
        between_batches: Callable[[], None] = lambda: None,
    ) -> Evaluation:
        plan = batching.in_order(len(clips), batch_size)
        batches = console.progress(self._pipeline.batches(clips, plan), f"Scoring {clips.name}", len(plan), "batches")
        results = []
        for indices, batch in zip(plan, batches, strict=True):
            with out_of_memory_explained(clips, indices):
                logits, losses = (tensor.numpy() for tensor in self._forward(batch))
            for column, (index, length) in enumerate(zip(indices, batch.lengths.numpy(), strict=True)):
                sample, text = clips.samples[index], decoder.decode(logits[:length, column])
                results.append(scoring.score_clip(sample.name, sample.transcript, text, float(losses[column])))
            between_batches()
        if spoilt := [clip.wav_filename for clip in results if not math.isfinite(clip.loss)]:
            log.warning(
                "The loss is not finite for %s of %s, left out of the mean loss: %s%s",
                *(
                    count(len(spoilt), "clip"),
                    clips.name,
                    ", ".join(spoilt[:10]),
                    " ..." * (len(spoilt) > 10),
                ),
            )
        return Evaluation(clips.name, scoring.ranked(results, by_cer=decoder.alphabet.bytes_mode))

    def test(
        self, sets: Sequence[ClipSet], options: TestOptions, decoder: Decoder, show: Callable[[str], None]
    ) -> list[Evaluation]:
        """Evaluate each set, `show` its report as soon as it is ready, and write --test_output_file."""
        evaluations = []
        for clips in sets:
            log.info("Testing on %s with %s.", clips.name, decoder.description)
            if unknown := decoder.unknown_words(sample.transcript for sample in clips.samples):
                log.warning(
                    "The scorer lacks %s of these transcripts (%s in all), which it can never get right: %s. "
                    "A scorer built from more text would help.",
                    count(len(unknown), "word"),
                    count(unknown.total(), "use"),
                    ", ".join(word for word, _ in unknown.most_common(8)) + ", ..." * (len(unknown) > 8),
                )
            evaluations.append(self.evaluate(clips, options.test_batch_size, decoder))
            if options.test_output_file:
                scoring.write_results(options.test_output_file, evaluations)
            show(scoring.format_report(evaluations[-1], options.report_count))
        return evaluations
