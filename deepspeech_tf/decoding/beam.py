"""CTC prefix beam search, with DeepSpeech's scoring."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding import kernels, spacing
from deepspeech_tf.decoding.base import Decoder, Hypothesis, Search
from deepspeech_tf.decoding.lexicon import free_lexicon, scorer_lexicon
from deepspeech_tf.decoding.lm import kenlm
from deepspeech_tf.decoding.lm.ngrams import BEGIN, MAX_ORDER
from deepspeech_tf.decoding.lm.scorer import Scorer, stored_form
from deepspeech_tf.decoding.seen import count_seen
from deepspeech_tf.errors import UserError

_LOG_FLOOR = float(np.log(np.finfo(np.float32).tiny))
_LEADING_SILENCE = float(np.log(0.999))  # the search starts once the blank is less likely than this

# Left alone, the beam of a long recording fills with variants of its first minutes, and its history
# grows with its width. So every _SETTLE_EVERY frames, the best prefix's labels that are both
# _OPEN_FRAMES and _OPEN_LABELS old become final, and prefixes that disagree with them leave the beam.
_SETTLE_EVERY, _OPEN_FRAMES, _OPEN_LABELS = 100, 500, 50


class BeamDecoder(Decoder):
    def __init__(
        self,
        alphabet: Alphabet,
        width: int,
        scorer: Scorer | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        cutoff_prob: float = 1.0,
        cutoff_top_n: int = 300,
    ) -> None:
        """`alpha` and `beta` default to the scorer's. Raises UserError if it does not fit the alphabet."""
        self.alphabet, self.width, self.scorer = alphabet, width, scorer
        self._cutoff_prob, self._cutoff_top_n = cutoff_prob, cutoff_top_n
        self.description = f"beam search of width {width}"
        self.spacing_check = None
        if scorer is None:
            self.lexicon = free_lexicon(alphabet)
            # Read-only like a scorer's, so that one compiled search serves both.
            self.model = kernels.LanguageModel(np.frombuffer(b"", "<u8"), np.zeros(0, kenlm.TABLE), 0.0, 0.0)
            self.description += " with no scorer"
            self.first_word = -1
        else:
            alpha = float(scorer.alpha if alpha is None else alpha)
            beta = float(scorer.beta if beta is None else beta)
            self.lexicon = scorer_lexicon(scorer, alphabet)
            self.model = kernels.LanguageModel(scorer.ngrams.blocks, scorer.ngrams.tables, alpha, beta)
            self.description += f" with {scorer.name} (alpha {alpha:.4g}, beta {beta:.4g})"
            self.first_word = int(scorer.ngrams.word_numbers([BEGIN])[0])
            if self._needs_spaces(scorer):
                self.spacing_check = spacing.SpacingCheck(alphabet, scorer.name)

    def _needs_spaces(self, scorer: Scorer) -> bool:
        if not scorer.bytes_mode:
            return not self.lexicon.by_character and any(map(spacing.UNSPACED.match, self.alphabet.labels))
        # In bytes mode: does the space often follow a Chinese or Thai character?
        space, *characters = scorer.ngrams.word_numbers([" ", *spacing.SAMPLE_CHARACTERS]).astype(np.int32)
        contexts = np.array([[each, *[-1] * (MAX_ORDER - 2)] for each in characters if each], np.int32)
        model = self.model._replace(alpha=1.0, beta=0.0)
        return sum(np.exp(kernels.word_bonus(model, context, space)) for context in contexts) > 0.15 * len(contexts)

    def _scorer_words(self, text: str) -> list[str]:
        """Text as the scorer's n-grams divide it."""
        if self.alphabet.bytes_mode:
            return list(text)
        return spacing.split_characters(text) if self.lexicon.by_character else text.split()

    def start(self) -> "BeamSearch":
        return BeamSearch(self)

    def unknown_words(self, transcripts: Iterable[str]) -> Counter[str]:
        if self.scorer is None:
            return Counter()
        words = Counter(word for transcript in transcripts for word in transcript.split())
        # A scorer of characters can write any word whose characters it has.
        units = {word: self._scorer_words(word) for word in words}
        distinct = list({unit for parts in units.values() for unit in parts})
        numbers = self.scorer.ngrams.word_numbers([stored_form(unit, self.alphabet) or "" for unit in distinct])
        writable = np.isin(numbers, self.lexicon.arcs["word"]) & (numbers > 0)
        known = {unit for unit, found in zip(distinct, writable, strict=True) if found}
        return Counter({word: times for word, times in words.items() if not known.issuperset(units[word])})

    def seen_sentences(self, transcripts: Iterable[str]) -> int:
        return 0 if self.scorer is None else count_seen(self.scorer, self.alphabet, transcripts, self._scorer_words)

    def log_probs(self, logits: np.ndarray) -> np.ndarray:
        """Log-softmax, with -inf for the labels that the cutoffs rule out. The blank always stays."""
        if logits.shape[1:] != (self.alphabet.num_classes,):
            raise UserError(
                f"The model has {logits.shape[-1]} outputs, but {self.alphabet.origin} calls for "
                f"{self.alphabet.num_classes}, with the blank. Use the alphabet that the model was trained with."
            )
        scores = np.array(logits, np.float64, order="C")
        peaks = scores.max(axis=1, keepdims=True)
        if not np.isfinite(peaks).all():
            raise UserError(
                "The model's outputs are not numbers: its weights have diverged. Use an earlier checkpoint."
            )
        scores -= peaks
        scores = np.maximum(scores - np.log(np.exp(scores).sum(axis=1, keepdims=True)), _LOG_FLOOR)
        if self._cutoff_prob < 1:
            falling = -np.sort(-scores, axis=1)[:, : self._cutoff_top_n]
            last = (np.exp(falling[:, :-1]).cumsum(axis=1) < self._cutoff_prob).sum(axis=1, keepdims=True)
            labels = scores[:, :-1]
            labels[labels < np.take_along_axis(falling, last, axis=1)] = -np.inf
        return scores


class BeamSearch(Search):
    def __init__(self, decoder: BeamDecoder) -> None:
        self._decoder = decoder
        self._work = kernels.Workspace.of(decoder.width)
        self._beam = np.zeros(decoder.width, kernels.PREFIX)
        empty = self._beam[0]
        empty["label_score"], empty["label"], empty["next_word"], empty["context"] = -np.inf, -1, -1, -1
        empty["key"], empty["context"][0] = 0x2545F4914F6CDD1D, decoder.first_word
        self._steps = np.zeros(1, kernels.STEP)
        self._size = self._used = 1
        self._frame, self._started = 0, False
        self._settled_labels: list[int] = []
        self._settled_frames: list[int] = []

    def feed(self, logits: np.ndarray) -> None:
        while len(logits):
            room = _SETTLE_EVERY - self._frame % _SETTLE_EVERY
            self._advance(self._decoder.log_probs(logits[:room]))
            if self._decoder.spacing_check:
                self._decoder.spacing_check.feed(logits[:room])
            logits = logits[room:]
            if self._frame % _SETTLE_EVERY == 0:
                self._settle()

    def _advance(self, log_probs: np.ndarray) -> None:
        if not self._started:
            sounding = np.flatnonzero(log_probs[:, -1] < _LEADING_SILENCE)
            self._started = bool(len(sounding))
            silent = int(sounding[0]) if self._started else len(log_probs)
            self._frame, log_probs = self._frame + silent, log_probs[silent:]
        decoder = self._decoder
        needed = self._used + 2 * decoder.width * len(log_probs)
        if needed > len(self._steps):
            grown = np.empty(needed + needed // 2, kernels.STEP)
            grown[: self._used] = self._steps[: self._used]
            self._steps = grown
        self._size, self._used = kernels.advance(
            log_probs,
            self._frame,
            self._beam,
            self._size,
            self._steps,
            self._used,
            decoder.lexicon.first_arcs,
            decoder.lexicon.arcs,
            decoder.model,
            self._work,
        )
        self._frame += len(log_probs)

    def _path(self, prefix: int) -> np.ndarray:
        """The indices of a prefix's unsettled steps, oldest first."""
        path, parents, step = [], self._steps["parent"], self._beam["step"][prefix]
        while step:
            path.append(step)
            step = parents[step]
        return np.array(path[::-1], np.int64)

    def _settle(self) -> None:
        beam, steps = self._beam[: self._size], self._steps[: self._used]
        path = self._path(int(beam["score"].argmax()))[:-_OPEN_LABELS]
        path = path[steps["frame"][path] < self._frame - _OPEN_FRAMES]
        self._settled_labels += steps["label"][path].tolist()
        self._settled_frames += steps["frame"][path].tolist()
        root = int(path[-1]) if len(path) else 0
        self._size, self._used = kernels.keep_descendants(steps, root, beam, np.zeros(len(steps), np.int32))

    def best(self) -> Hypothesis:
        decoder, lexicon = self._decoder, self._decoder.lexicon
        beam, space = self._beam[: self._size], decoder.alphabet.space or 0
        index, score = kernels.best_ending(beam, lexicon.first_arcs, lexicon.arcs, decoder.model, space)
        steps = self._steps[self._path(index)]
        labels = (*self._settled_labels, *steps["label"].tolist())
        return Hypothesis(labels, (*self._settled_frames, *steps["frame"].tolist()), score)
