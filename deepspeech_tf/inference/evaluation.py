"""A model and a set of clips -> loss, WER and CER."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from deepspeech_tf.config.inference import TestOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.audio.bandwidth import narrow_band_notice
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.inference import scoring
from deepspeech_tf.inference.details import detail
from deepspeech_tf.inference.scoring import ClipResult, Evaluation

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


class Evaluator(ABC):
    """Decodes and scores the logits that a subclass computes."""

    @abstractmethod
    def logits(self, clips: ClipSet, batch_size: int) -> Iterator[tuple[int, np.ndarray, float]]:
        """Each clip once: its index, its logits [frames, classes] and its loss."""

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
