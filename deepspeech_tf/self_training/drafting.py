"""Untranscribed clips -> the drafts that the model is surest of."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.data import text
from deepspeech_tf.data.encoded_pipeline import EncodedPipeline
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.draft import Draft
from deepspeech_tf.data.manifests.index import SampleIndex
from deepspeech_tf.data.manifests.listing import probed_set
from deepspeech_tf.inference.confidence import Confidence
from deepspeech_tf.training.encoding import encode_corpus
from deepspeech_tf.training.engine import Engine


class Rated(NamedTuple):
    draft: Draft
    seconds: float
    confidence: float  # the expected share of its letters that lie in right words


def draft_all(engine: Engine, speech: ClipSet, rater: Confidence, training_s: Callable[[], float]) -> list[Rated]:
    """With the weights that `engine` holds. A clip gets no draft if the model writes nothing that could be learnt."""
    setup, decoder, alphabet = engine.setup, rater.decoder, engine.setup.spec.alphabet
    clips, rated = _as_input(speech, setup.spec), []
    if isinstance(setup.pipeline, EncodedPipeline):
        encode_corpus(setup.pipeline, [clips], training_s, start_at=0)
    for index, logits, _ in engine.evaluator.logits(clips, setup.config.training.dev_batch_size):
        if not np.isfinite(logits).all():
            continue
        search = decoder.start()
        search.feed(logits)
        best = search.best()
        words = text.clean(decoder.text(best))
        if words and "\ufffd" not in words and not alphabet.spell(words)[1]:
            letters = np.array(rater.of_labels(logits, best))[np.array(best.labels) != alphabet.space]
            rated.append(Rated(Draft.of(clips.samples[index], words), clips.seconds[index], float(letters.mean())))
    return rated


def _as_input(speech: ClipSet, spec: ModelSpec) -> ClipSet:
    """The clips as this model's pipeline takes them, shortest first. It needs a text, so each gets one label."""
    samples = SampleIndex(Draft.of(each, spec.alphabet.decode([0])) for each in speech.samples)
    clips = probed_set("unlabelled", samples, spec.features.audio_sample_rate)
    frames = np.array([spec.extractor.count_frames(length) for length in clips.frames.tolist()], np.int32)
    order = np.argsort(frames, kind="stable")
    return dataclasses.replace(clips, frames=frames).select(order[frames[order] >= spec.input_frames(1)])


def most_confident(rated: Sequence[Rated], share: float) -> list[Rated]:
    """Until they make up `share` of the seconds."""
    ranked = sorted(rated, key=lambda each: -each.confidence)
    seconds = np.cumsum([0, *(each.seconds for each in ranked)])
    return ranked[: np.searchsorted(seconds, share * seconds[-1])]
