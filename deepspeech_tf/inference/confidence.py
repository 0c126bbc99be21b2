"""How likely each decoded word is to be right.

The evidence is first of all the word's posterior: by CTC, or among a beam search's best results. A logistic regression,
fitted on the dev set, turns it and a few other features into a probability. In a script without spaces, each character
counts as a word.
"""

import codecs
import json
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex
from rapidfuzz.distance import Levenshtein

from deepspeech_tf import files
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.console import count, log
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.base import Decoder, Hypothesis, NBest, Stretch
from deepspeech_tf.decoding.run import fingerprint
from deepspeech_tf.decoding.spacing import UNSPACED
from deepspeech_tf.errors import UserError

FILE = "confidence.json"
FORMAT_VERSION = 2
FEWEST_WORDS = 50  # to calibrate on

_KIND = files.Kind("confidence")
_FEATURES = (
    "bias",
    "posterior",
    "log_odds",
    "log_loss",
    "weakest_label",
    "entropy",
    "length",
    "neighbours",
    "unknown",
    # Version 1 lacks the rest, so they count for nothing there.
    "flattened",
    "among_rivals",
    "scorer_bonus",
)
_UNCALIBRATED = {"posterior": 1.0}
_PRIOR = 1.0  # how strongly the fit is held to that, which matters only on a small dev set
_TEMPERATURE = 2.0  # flattens scores by which nearly every word would be certain
_LEAST_BONUS = -100.0  # a closed vocabulary charges far more for a word that is cut off
_WORD = regex.compile(rf"(?V1){UNSPACED.pattern}\p{{M}}*|[\S--{UNSPACED.pattern}]+")


class Span(NamedTuple):
    """A word, and its place in a sequence of labels."""

    text: str
    start: int
    stop: int


def word_spans(labels: Sequence[int], alphabet: Alphabet) -> list[Span]:
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    texts = [utf8.decode(bytes([label + 1])) if alphabet.bytes_mode else alphabet.labels[label] for label in labels]
    if alphabet.space is None:
        return [Span(text, index, index + 1) for index, text in enumerate(texts)]
    owners = [index for index, text in enumerate(texts) for _ in text]  # the label that completes each code point
    spans = []
    for word in _WORD.finditer("".join(texts)):
        start = owners[word.start()]
        while start and not texts[start - 1]:  # the first bytes of a character
            start -= 1
        spans.append(Span(unicodedata.normalize("NFC", word[0]), start, owners[word.end() - 1] + 1))
    return spans


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return odds / odds.sum(axis=1, keepdims=True)


def _posterior(probs: np.ndarray, labels: Sequence[int]) -> float:
    """CTC's forward algorithm: the probability that probs [frames, classes] spell `labels`."""
    states = np.full(2 * len(labels) + 1, probs.shape[1] - 1)
    states[1::2] = labels
    moves = np.eye(len(states)) + np.eye(len(states), k=1) + np.diag(states[2:] != states[:-2], k=2)
    forward = np.eye(1, len(states))[0]
    for emitted in probs[:, states]:
        forward = forward @ moves * emitted
    return float(forward[-2:].sum())


def _n_best_log_odds(n_best: NBest, words: Sequence[Span], alphabet: Alphabet, temperature: float = 1) -> np.ndarray:
    """Of each word, by the results that have it too. Unlike CTC's posterior, this counts the scorer's evidence."""
    weights = softmax(np.nan_to_num([[score for score, _ in n_best]], neginf=-1e30) / temperature)[0]
    share = weights @ [_matched(words, labels, alphabet) for _, labels in n_best]
    return np.log((share + 0.01) / (1.01 - share))  # what has left the beam is not impossible


def _matched(words: Sequence[Span], labels: Sequence[int], alphabet: Alphabet) -> np.ndarray:
    """Which of `words` are among those of `labels`, once the two are aligned as for the WER."""
    others = [word.text for word in word_spans(labels, alphabet)]
    matched = np.zeros(len(words), bool)
    for block in Levenshtein.editops([word.text for word in words], others).as_matching_blocks():
        matched[block.a : block.a + block.size] = True
    return matched


def _stretches(hypothesis: Hypothesis, words: Sequence[Span], num_frames: int, alphabet: Alphabet) -> list[Stretch]:
    """Each word with the spaces beside it, since it is wrong too if one of those is."""
    labels, space, stretches = hypothesis.labels, (alphabet.space,), []
    edges = [0, *hypothesis.frames[1:], num_frames]  # label i has the frames from edges[i] to edges[i + 1]
    for _, start, stop in words:
        start -= labels[start - 1 : start] == space
        stop += labels[stop : stop + 1] == space
        stretches.append(Stretch(slice(start, stop), slice(edges[start], max(edges[stop], edges[start] + 1))))
    return stretches


def _features(logits: np.ndarray, hypothesis: Hypothesis, words: Sequence[Span], decoder: Decoder) -> np.ndarray:
    """[words, features], in the order of _FEATURES."""
    stretches = _stretches(hypothesis, words, len(logits), decoder.alphabet)
    losses, flattened, weakest, entropies, among_rivals, bonuses = np.zeros((6, len(words)))
    for number, stretch in enumerate(stretches):
        probs, labels = softmax(logits[stretch.frames]), hypothesis.labels[stretch.labels]
        losses[number] = -np.log(np.clip(_posterior(probs, labels), 1e-9, 1 - 1e-6))
        flattened[number] = np.log(_posterior(softmax(logits[stretch.frames] / _TEMPERATURE), labels) + 1e-12)
        weakest[number] = probs[:, labels].max(axis=0).min()
        entropies[number] = -(probs * np.log(probs + 1e-30)).sum() / len(labels)
    log_odds, log_losses, n_best = -np.log(np.expm1(losses)), np.log(losses + 0.01), hypothesis.n_best()
    beside = np.pad(log_losses, 1, "edge")
    unknown = decoder.lacking_words(word.text for word in words)
    for number, opinion in enumerate(decoder.reconsider(logits, hypothesis.labels, stretches)):
        [among_rivals[number]] = _n_best_log_odds(opinion.rivals, [words[number]], decoder.alphabet, _TEMPERATURE)
        bonuses[number] = max(opinion.bonus, _LEAST_BONUS)
    columns = {
        "bias": np.ones(len(words)),
        "posterior": _n_best_log_odds(n_best, words, decoder.alphabet) if len(n_best) > 1 else log_odds,
        "log_odds": log_odds,
        "log_loss": log_losses,
        "weakest_label": weakest,
        "entropy": np.log(entropies + 0.01),
        "length": np.log([word.stop - word.start for word in words]),
        "neighbours": (beside[:-2] + beside[2:]) / 2,
        "unknown": [word.text in unknown for word in words],
        "flattened": flattened,
        "among_rivals": among_rivals,
        "scorer_bonus": bonuses,
    }
    return np.column_stack([columns[name] for name in _FEATURES])


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _as_vector(coefficients: Mapping[str, float]) -> np.ndarray:
    return np.array([coefficients.get(name, 0.0) for name in _FEATURES], np.float64)


@dataclass(frozen=True)
class Confidence:
    """Rates the words that `decoder` writes."""

    decoder: Decoder
    coefficients: Mapping[str, float] | None = None
    dev_words: int = 0  # that it was calibrated on

    @property
    def calibrated(self) -> bool:
        return self.coefficients is not None

    @property
    def description(self) -> str:
        if self.calibrated:
            return f"Confidences are calibrated on {count(self.dev_words, 'word')} of the dev set."
        return (
            "Confidences are not calibrated for this model and decoder: they rank the words, but are no true "
            "probabilities. `train` calibrates them if it has --dev_files."
        )

    def of_labels(self, logits: np.ndarray, hypothesis: Hypothesis) -> list[float]:
        """For each label, the probability that its word is right; 1 for a space. logits are [frames, classes]."""
        rated = np.ones(len(hypothesis.labels))
        if words := word_spans(hypothesis.labels, self.decoder.alphabet):
            scores = _features(logits, hypothesis, words, self.decoder) @ _as_vector(self.coefficients or _UNCALIBRATED)
            for word, probability in zip(words, _sigmoid(scores), strict=True):
                rated[word.start : word.stop] = probability
        return rated.round(3).tolist()


def are_right(words: Sequence[Span], transcript: str, alphabet: Alphabet) -> np.ndarray:
    return _matched(words, alphabet.spell(transcript)[0], alphabet)


def fit(decoder: Decoder, logits: Iterable[np.ndarray], transcripts: Iterable[str]) -> Confidence:
    """On clips that the model was not trained on. It stays uncalibrated if they give too few words."""
    features, right = [], []
    for clip, transcript in zip(logits, transcripts, strict=True):
        search = decoder.start()
        search.feed(clip)
        hypothesis = search.best()
        if words := word_spans(hypothesis.labels, decoder.alphabet):
            features.append(_features(clip, hypothesis, words, decoder))
            right.append(are_right(words, transcript, decoder.alphabet))
    if (total := sum(map(len, right))) < FEWEST_WORDS:
        return Confidence(decoder)
    fitted = _logistic_regression(np.concatenate(features), np.concatenate(right))
    return Confidence(decoder, dict(zip(_FEATURES, fitted.tolist(), strict=True)), total)


def _logistic_regression(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Newton's method, which is safe from zero, since the curvature is greatest there."""
    coefficients, prior = np.zeros(x.shape[1]), _as_vector(_UNCALIBRATED)
    for _ in range(30):
        predicted = _sigmoid(x @ coefficients)
        gradient = x.T @ (predicted - y) + _PRIOR * (coefficients - prior)
        curvature = (x.T * predicted * (1 - predicted)) @ x + _PRIOR * np.eye(len(prior))
        coefficients -= np.linalg.solve(curvature, gradient)
    return coefficients


def calibrate(
    folder: Path,
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray],
    decoders: Iterable[Decoder],
    logits: Sequence[np.ndarray],
    transcripts: Sequence[str],
) -> None:
    """Fit each of `decoders` on the dev set's logits, and store the results in the run's `folder`."""
    fits = [each for each in (fit(decoder, logits, transcripts) for decoder in decoders) if each.calibrated]
    if not fits:
        log.info("Confidences stay uncalibrated: the model writes under %d words on the dev set.", FEWEST_WORDS)
        return
    stored = {each.decoder.identity: {"coefficients": each.coefficients, "words": each.dev_words} for each in fits}
    record = {"format_version": FORMAT_VERSION, "model": fingerprint(spec, weights), "decoders": stored}
    if files.write_or_keep(folder / FILE, json.dumps(record, indent=2) + "\n", _KIND):
        log.info("%s", fits[-1].description)


def load(places: Iterable[Path], spec: ModelSpec, weights: Mapping[str, np.ndarray], decoder: Decoder) -> Confidence:
    """The calibration for just these weights and this decoder, if one of `places` (runs or their files) has it."""
    return load_for(places, lambda: fingerprint(spec, weights), decoder)


def load_for(places: Iterable[Path], model: Callable[[], str], decoder: Decoder) -> Confidence:
    """`model` gives the weights' fingerprint, which takes time, so it is asked only if there is a calibration."""
    paths = dict.fromkeys((place.parent if place.is_file() else place) / FILE for place in places)
    for path in filter(Path.is_file, paths):
        try:
            record = json.loads(files.read_text(path))
            if record["format_version"] not in (1, FORMAT_VERSION):
                log.warning("%s is from a later release of deepspeech-tf, so it is not used.", path)
            elif record["model"] == model() and decoder.identity in record["decoders"]:
                found = record["decoders"][decoder.identity]
                coefficients = {name: float(value) for name, value in found["coefficients"].items()}
                return Confidence(decoder, coefficients, int(found["words"]))
        except (UserError, ValueError, LookupError, TypeError, AttributeError):
            log.warning("%s is damaged, so it is not used.", path)
    return Confidence(decoder)
