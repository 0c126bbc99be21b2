"""A model and a set of clips -> loss, WER and CER."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.config.inference import TestOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data import batching
from deepspeech_tf.data.audio.bandwidth import narrow_band_notice
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.data.pipeline import Batch, Pipeline, batch_spec
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import on_replicas
from deepspeech_tf.inference import scoring
from deepspeech_tf.inference.details import detail
from deepspeech_tf.inference.scoring import ClipResult, Evaluation
from deepspeech_tf.ops.ctc import ctc_loss

_WHY_THE_SCORER_WRITES_NOTHING = (
    "Greedy decoding does give letters, so the likely cause is the scorer: its words do not match them, or its weights "
    "are far off. Test with --greedy, and run `tune` once the model spells roughly right."
)


def _first_few(items: Sequence[str], most: int) -> str:
    return ", ".join([*items[:most], "..."] if len(items) > most else items)


def pooled(name: str, results: Sequence[ClipResult], decoder: Decoder) -> Evaluation:
    if spoilt := [clip.wav_filename for clip in results if not math.isfinite(clip.loss)]:
        log.warning(
            "The loss is not finite for %s of %s, left out of the mean loss: %s",
            count(len(spoilt), "clip"),
            name,
            _first_few(spoilt, 10),
        )
    by_cer = decoder.alphabet.bytes_mode or not scoring.has_words([clip.src for clip in results])
    return Evaluation(name, scoring.ranked(results, by_cer))


class Evaluator:
    def __init__(self, model: keras.Model, strategy: Any, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._replicas = len(strategy.extended.worker_devices)

        def forward(batch: Batch) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            logits, lengths = model((batch.features, batch.lengths))
            return (
                logits,
                lengths,
                ctc_loss(tf.transpose(logits, [1, 0, 2]), lengths, batch.labels, batch.label_lengths),
            )

        self._forward = tf.function(
            lambda batches: on_replicas(strategy, forward, batches),
            input_signature=[[batch_spec(pipeline.feature_size)] * self._replicas],
            autograph=False,
        )

    def logits(self, clips: ClipSet, batch_size: int) -> Iterator[tuple[int, np.ndarray, float]]:
        """Each clip once: its index, its logits [frames, classes] and its loss. Each replica takes whole batches."""
        plan = batching.in_order(len(clips), batch_size)
        batches = console.progress(self._pipeline.batches(clips, plan), f"Scoring {clips.name}", len(plan), "batches")
        planned = zip(plan, batches, strict=True)
        while group := list(itertools.islice(planned, self._replicas)):
            fillers = [group[0][1]] * (self._replicas - len(group))
            with out_of_memory_explained(clips, group[-1][0]):
                results = self._forward([*(batch for _, batch in group), *fillers])
                arrays = [[tensor.numpy() for tensor in result] for result in results[: len(group)]]
            for (indices, _), (logits, lengths, losses) in zip(group, arrays, strict=True):
                for column, index in enumerate(indices):
                    yield int(index), logits[column, : lengths[column]], float(losses[column])

    def evaluate(
        self,
        clips: ClipSet,
        batch_size: int,
        decoder: Decoder,
        between_clips: Callable[[], None] = lambda: None,
    ) -> Evaluation:
        return pooled(clips.name, self.results(clips, batch_size, decoder, between_clips), decoder)

    def results(
        self, clips: ClipSet, batch_size: int, decoder: Decoder, between_clips: Callable[[], None]
    ) -> list[ClipResult]:
        results = []
        for index, logits, loss in self.logits(clips, batch_size):
            sample = clips.samples[index]
            results.append(scoring.score_clip(sample.name, sample.transcript, decoder.decode(logits), loss))
            between_clips()
        return results

    def test(
        self,
        sets: Sequence[ClipSet],
        trained_on: TrainingData,
        options: TestOptions,
        decoder: Decoder,
        show: Callable[[str], None],
    ) -> list[Evaluation]:
        """Evaluate each set, `show` its report as soon as it is ready, and write --test_output_file."""
        if sets and not trained_on.known:
            log.info("This model does not say what it was trained on, so copies of its training clips go unnoticed.")
        evaluations = []
        for clips in sets:
            evaluations.append(self._test(clips, trained_on, options.test_batch_size, decoder))
            if options.test_output_file:
                scoring.write_results(options.test_output_file, evaluations)
            show(scoring.format_report(evaluations[-1], options.report_count))
            for warning in evaluations[-1].warnings:
                log.warning("%s", warning)
        return evaluations

    def _test(self, clips: ClipSet, trained_on: TrainingData, batch_size: int, decoder: Decoder) -> Evaluation:
        log.info("Testing on %s with %s.", clips.name, decoder.description)
        transcripts = [sample.transcript for sample in clips.samples]
        if unknown := decoder.unknown_words(transcripts):
            log.warning(
                "The scorer lacks %s of these transcripts (%s in all), which it can never get right: %s. "
                "A scorer built from more text would help.",
                count(len(unknown), "word"),
                count(unknown.total(), "use"),
                _first_few([word for word, _ in unknown.most_common()], 8),
            )
        leaked, greedy = trained_on.covers(clips), GreedyDecoder(decoder.alphabet)
        results, greedy_texts = [], []
        for index, logits, loss in self.logits(clips, batch_size):
            sample = clips.samples[index]
            result = scoring.score_clip(
                sample.name, sample.transcript, decoder.decode(logits), loss, bool(leaked[index])
            )
            audio_id = f"{clips.content_ids[index]:016x}"
            results.append(dataclasses.replace(result, speaker=sample.speaker, audio_id=audio_id))
            greedy_texts.append(greedy.decode(logits))
        warnings = []
        if not any(result.res for result in results):
            cause = _WHY_THE_SCORER_WRITES_NOTHING if any(greedy_texts) else scoring.WHY_NOTHING_IS_WRITTEN
            warnings.append(f"Every result on {clips.name} is empty. {cause}")
        if notice := narrow_band_notice(clips.name, clips.bandwidth_hz, trained_on.bandwidth_hz):
            warnings.append(notice)
        evaluation = pooled(clips.name, results, decoder)
        details = detail(
            results,
            decoder.alphabet,
            evaluation.has_words,
            trained_on.unseen_words(transcripts),
            greedy_texts=() if isinstance(decoder, GreedyDecoder) else greedy_texts,
        )
        return dataclasses.replace(
            evaluation,
            details=details,
            left_out=clips.left_out,
            seen_by_scorer=decoder.seen_sentences(transcripts),
            warnings=warnings,
        )
