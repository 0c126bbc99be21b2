"""How many of a set's sentences were in a scorer's text, where they flatter the set's error rates.

Any n-gram model shows this, since it lists every n-gram of its text, unless it was pruned. For that case, and for
short n-grams, build_scorer adds the sentences' hashes to the file.
"""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding import kernels
from deepspeech_tf.decoding.lm.ngrams import BEGIN, END, TELLING_ORDER
from deepspeech_tf.decoding.lm.scorer import Scorer, sentence_hash, stored_form
from deepspeech_tf.decoding.spacing import count_words

PHRASE_WORDS = 3  # anything shorter is in every text
_LONG_WORDS, _LONG_BYTES = 6, 28  # unrelated texts seldom share a sentence that is so long in both ways
_MOST_CHANCE = 0.01

Split = Callable[[str], list[str]]  # a sentence -> the scorer's words


def _listed_ngrams(scorer: Scorer, words: np.ndarray) -> list[bool]:
    """For each n-gram of the model's full order in a sentence of word numbers: does the model list it?"""
    model = kernels.LanguageModel(scorer.ngrams.blocks, scorer.ngrams.tables, 0.0, 0.0)
    order = min(len(model.tables), len(words))
    ngrams = (words[start : start + order] for start in range(len(words) - order + 1))
    return [bool(ngram.all()) and kernels.has_ngram(model, ngram) for ngram in ngrams]


def _found_in_ngrams(scorer: Scorer, alphabet: Alphabet, sentences: list[str], split: Split) -> set[str]:
    """The sentences whose every n-gram the model lists, where chance does not explain that."""
    units = list(map(split, sentences))
    distinct = list({unit for each in units for unit in each})
    forms = [BEGIN, END, *(stored_form(unit, alphabet) or "" for unit in distinct)]
    numbers = dict(zip([BEGIN, END, *distinct], scorer.ngrams.word_numbers(forms).tolist(), strict=True))
    if scorer.bytes_mode and not numbers.get(" "):  # KenLM's tools cannot make a word of the space
        units = [[unit for unit in each if unit != " "] for each in units]

    def listed(words: list[str]) -> list[bool]:
        return _listed_ngrams(scorer, np.array([numbers[word] for word in [BEGIN, *words, END]], np.int32))

    forwards = [listed(each) for each in units]
    # How often the model lists an n-gram of a sentence that it has not seen. The sentences that it lacks tell
    # that, and so do all of them backwards, which shows a model that lists everything, as one of digits does.
    lacking = [hit for hits in forwards if not all(hits) for hit in hits]
    if len(scorer.ngrams.tables) >= TELLING_ORDER and not scorer.bytes_mode:
        lacking = []  # such long n-grams, from <s> to </s>, hardly add up to a sentence by chance
    backwards = [hit for each in units if len(each) >= PHRASE_WORDS for hit in listed(each[::-1])]
    hit_rate = max(sum(hits) / (len(hits) + 10) for hits in (lacking, backwards))
    # Neighbouring n-grams overlap, so only every second one counts as new evidence.
    whole = {sentence: len(hits) for sentence, hits in zip(sentences, forwards, strict=True) if all(hits)}
    certain = {sentence for sentence, size in whole.items() if size == 1 or hit_rate ** (size / 2) < _MOST_CHANCE}
    return set(whole) if len(certain) > 0.75 * len(whole) else certain


def _found_in_hashes(scorer: Scorer, sentences: list[str]) -> set[str]:
    hashes = np.array(list(map(sentence_hash, sentences)), np.uint64)
    firsts, ends = (np.searchsorted(scorer.sentence_hashes, hashes, side) for side in ("left", "right"))
    return {sentence for sentence, found in zip(sentences, ends > firsts, strict=True) if found}


def count_seen(scorer: Scorer, alphabet: Alphabet, transcripts: Iterable[str], split: Split) -> int:
    """Short sentences count only where so many were seen that the set must have been in the text."""
    uses = Counter(filter(None, transcripts))
    seen = _found_in_hashes(scorer, list(uses)) | _found_in_ngrams(scorer, alphabet, list(uses), split)
    phrases = {sentence for sentence in uses if count_words(sentence) >= PHRASE_WORDS}
    long = {each for each in phrases if count_words(each) >= _LONG_WORDS and len(each.encode()) >= _LONG_BYTES}
    if len(seen & phrases) < max(2, len(phrases) / 4) and len(seen & long) < max(2, len(long) / 5):
        seen &= long
    return sum(uses[sentence] for sentence in seen)
