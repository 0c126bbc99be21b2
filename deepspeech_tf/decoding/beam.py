"""CTC prefix beam search: with DeepSpeech's scoring, or with a scorer that can spell new words."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from deepspeech_tf.config.scorer import Weights
from deepspeech_tf.console import count
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding import kernels, spacing
from deepspeech_tf.decoding.base import Decoder, Hypothesis, NBest, Opinion, Search, Stretch
from deepspeech_tf.decoding.hot_words import automaton
from deepspeech_tf.decoding.lexicon import free_lexicon, scorer_lexicon, word_shapes
from deepspeech_tf.decoding.lm import kenlm
from deepspeech_tf.decoding.lm.ngrams import BEGIN, MAX_ORDER
from deepspeech_tf.decoding.lm.scorer import Scorer, letter_names, stored_form, word_ending
from deepspeech_tf.decoding.seen import count_seen
from deepspeech_tf.errors import UserError

_LOG_FLOOR = float(np.log(np.finfo(np.float32).tiny))
_LEADING_SILENCE = float(np.log(0.999))  # the search starts once the blank is less likely than this

# Left alone, the beam of a long recording fills with variants of its first minutes, and its history
# grows with its width. So every _SETTLE_EVERY frames, the best prefix's labels that are both
# _OPEN_FRAMES and _OPEN_LABELS old become final, and prefixes that disagree with them leave the beam.
_SETTLE_EVERY, _OPEN_FRAMES, _OPEN_LABELS = 100, 500, 50

# A search that can write any word needs no label that is less likely than this, and no prefix that far behind.
_LEAST_LOG_PROB, _MARGIN = -9.0, 14.0

_STRETCH_WIDTH = 16  # of the search that reconsiders one word


def _model(binary: kenlm.KenlmBinary | None, alpha: float, beta: float) -> kernels.LanguageModel:
    if binary is None:  # read-only like a scorer's, so that one compiled search serves both
        return kernels.LanguageModel(np.frombuffer(b"", "<u8"), np.zeros(0, kenlm.TABLE), 0.0, 0.0)
    return kernels.LanguageModel(binary.blocks, binary.tables, float(alpha), float(beta))


class BeamDecoder(Decoder):
    def __init__(
        self,
        alphabet: Alphabet,
        width: int,
        scorer: Scorer | None = None,
        weights: Weights | None = None,
        cutoff_prob: float = 1.0,
        cutoff_top_n: int = 300,
        hot_words: Mapping[str, float] | None = None,
    ) -> None:
        """`weights` default to the scorer's. Raises UserError if it does not fit the alphabet."""
        self.alphabet, self.width, self.scorer, self._hot_words = alphabet, width, scorer, hot_words or {}
        self._cutoff_prob, self._cutoff_top_n = cutoff_prob, cutoff_top_n
        self.weights = weights or (scorer.weights if scorer else Weights(0.0, 0.0))
        self.lexicon = scorer_lexicon(scorer, alphabet) if scorer else free_lexicon(alphabet)
        if scorer and scorer.pairs:  # its weights are larger by about this factor, and a boost must match them
            self._hot_words = {name: boost * scorer.pairs.temperature for name, boost in self._hot_words.items()}
        self._hot = automaton(self._hot_words, alphabet)
        self._shapes, self._letters = np.zeros((0, 0), np.int32), np.zeros(0, np.int32)

        self.empty = np.zeros(1, kernels.PREFIX)  # the prefix that a search starts from
        empty = self.empty[0]
        empty["label_score"], empty["key"] = -np.inf, 0x2545F4914F6CDD1D
        empty["label"] = empty["next_word"] = empty["context"] = empty["letters"] = -1
        if alphabet.space is not None:
            empty["hot_state"] = self._hot.targets[0, self._hot.columns[alphabet.space]]
        if scorer:
            empty["context"][0] = scorer.ngrams.word_numbers([BEGIN])[0]
        if scorer and scorer.letters:
            self._shapes = word_shapes(alphabet, self.lexicon.by_character)
            self._letters = scorer.letters.word_numbers(letter_names(alphabet)).astype(np.int32)
            start = scorer.letters.word_numbers([*word_ending(alphabet), BEGIN])
            empty["letters"][: len(start)] = start
        self.scoring = self._scoring()
        self.spacing_check = None
        if scorer and self._needs_spaces(scorer):
            self.spacing_check = spacing.SpacingCheck(alphabet, scorer.name)

    @property
    def can_spell(self) -> bool:
        return len(self._shapes) > 0

    @property
    def description(self) -> str:
        scorer = "no scorer"
        if self.scorer:
            scorer = f"{self.scorer.name} (alpha {self.weights.alpha:.4g}, beta {self.weights.beta:.4g})"
        hot_words = f", and {count(len(self._hot_words), 'hot word')}" if self._hot_words else ""
        return f"beam search of width {self.width} with {scorer}{hot_words}"

    @property
    def identity(self) -> str:
        sizes = self.scorer.ngrams.tables["entries"].tolist() if self.scorer else []
        return f"beam search with n-grams {sizes} and weights {list(self.weights)}"

    def _scoring(self) -> kernels.Scoring:
        scorer, weights, space = self.scorer, self.weights, self.alphabet.space
        letters = _model(scorer.letters if scorer else None, weights.letter_alpha, weights.letter_beta)
        pairs = scorer.pairs if scorer and self.can_spell else None
        pair_model = _model(pairs.ngrams, pairs.share, 0) if pairs else _model(None, 0, 0)
        most_bonus = weights.letter_beta if self.can_spell else weights.beta
        if pairs:
            most_bonus += (weights.alpha + weights.letter_alpha) * kernels.MOST_LETTER_SCORE
        boost = max([0.0, *self._hot_words.values()])
        return kernels.Scoring(
            self.lexicon.first_arcs,
            self.lexicon.arcs,
            _model(scorer.ngrams if scorer else None, weights.alpha, weights.beta),
            kernels.Speller(letters, pair_model, self._letters, self._shapes, float(weights.unknown)),
            self._hot,
            -1 if space is None else space,
            most_label_bonus=float(max(most_bonus, 0) + boost),
            least_log_prob=_LEAST_LOG_PROB - boost if self.can_spell else -np.inf,
            margin=_MARGIN + boost if self.can_spell else np.inf,
            temperature=pairs.temperature if pairs else 1.0,
        )

    def variant(self, weights: Weights, width: int, closed: bool = False) -> "BeamDecoder":
        """A copy that shares the lexicon, which takes long to build for a large scorer."""
        variant = copy.copy(self)
        variant.weights, variant.width = weights, width
        if closed:
            variant._shapes = self._shapes[:0]
        variant.scoring = variant._scoring()
        return variant

    def shortened(self, logits: np.ndarray) -> np.ndarray:
        """With one frame for each stretch in which no label is worth trying. It decodes alike, and faster."""
        sounding = self.log_probs(logits)[:, :-1].max(axis=1) >= self.scoring.least_log_prob
        return logits[sounding | np.roll(sounding, 1)]

    def _needs_spaces(self, scorer: Scorer) -> bool:
        if not scorer.bytes_mode:
            return not self.lexicon.by_character and any(map(spacing.UNSPACED.match, self.alphabet.labels))
        # In bytes mode: does the space often follow a Chinese or Thai character?
        space, *characters = scorer.ngrams.word_numbers([" ", *spacing.SAMPLE_CHARACTERS]).astype(np.int32)
        contexts = np.array([[each, *[-1] * (MAX_ORDER - 2)] for each in characters if each], np.int32)
        model = _model(scorer.ngrams, 1.0, 0.0)
        return sum(np.exp(kernels.word_bonus(model, context, space)) for context in contexts) > 0.15 * len(contexts)

    def _scorer_words(self, text: str) -> list[str]:
        """Text as the scorer's n-grams divide it."""
        if self.alphabet.bytes_mode:
            return list(text)
        if self.alphabet.space is None:
            return spacing.split_labels(text, self.alphabet)
        return spacing.split_characters(text) if self.lexicon.by_character else text.split()

    def start(self) -> "BeamSearch":
        return BeamSearch(self)

    def reconsider(self, logits: np.ndarray, labels: Sequence[int], stretches: Sequence[Stretch]) -> list[Opinion]:
        """Each is searched alone, after the labels before it. The beam of a whole clip holds few rivals of one word."""
        if self.scorer is None:
            return []
        prefixes, work = self.empty.repeat(len(labels) + 1), kernels.Workspace.of(1, self.alphabet.blank)
        kernels.follow_labels(prefixes, np.array(labels, np.int32), self.scoring, work)
        narrow, opinions = self.variant(self.weights, _STRETCH_WIDTH), []
        narrow.spacing_check = None
        for stretch in stretches:
            narrow.empty = prefixes[stretch.labels][:1]
            search = narrow.start()
            search.feed(logits[stretch.frames])
            opinions.append(Opinion(float(prefixes["bonus"][1:][stretch.labels].sum()), search.n_best()))
        return opinions

    def unknown_words(self, transcripts: Iterable[str]) -> Counter[str]:
        return Counter() if self.can_spell else self.lacking_words(transcripts)

    def lacking_words(self, transcripts: Iterable[str]) -> Counter[str]:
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
        self._work = kernels.Workspace.of(decoder.width, decoder.alphabet.blank)
        self._beam = np.zeros(decoder.width, kernels.PREFIX)
        self._beam[:1] = decoder.empty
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
            if self._frame % _SETTLE_EVERY == 0 and self._frame >= _OPEN_FRAMES:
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
            log_probs, self._frame, self._beam, self._size, self._steps, self._used, decoder.scoring, self._work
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
        index, score = kernels.best_ending(self._beam[: self._size], self._decoder.scoring, self._work)
        steps = self._steps[self._path(index)]
        labels = (*self._settled_labels, *steps["label"].tolist())
        return Hypothesis(labels, (*self._settled_frames, *steps["frame"].tolist()), score, self.n_best)

    def n_best(self, most: int = 64) -> NBest:
        scoring, labels = self._decoder.scoring, self._steps["label"]
        scores = [kernels.best_ending(self._beam[at : at + 1], scoring, self._work)[1] for at in range(self._size)]
        order = np.argsort(scores)[::-1][:most].tolist()
        return [(scores[at], self._settled_labels + labels[self._path(at)].tolist()) for at in order]
