"""How many of a set's sentences were in a scorer's text, where they flatter the set's error rates."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import regex

from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding import kernels
from deepspeech_tf.decoding.lm.ngrams import BEGIN, END
from deepspeech_tf.decoding.lm.scorer import Scorer, stored_form

_PHRASE_WORDS = 3  # anything shorter is in every text
_LONG_WORDS = 6  # unrelated texts seldom share a sentence of this length
_MOST_CHANCE = 0.01
# In scripts without spaces, about a word: two characters of Chinese, or four of Thai.
_WORD = regex.compile(r"\p{Line_Break=ID}{1,2}|\p{Line_Break=SA}{1,4}|[^\s\p{Line_Break=ID}\p{Line_Break=SA}]+")


def _listed_ngrams(scorer: Scorer, words: np.ndarray) -> list[bool]:
    """For each n-gram of the model's full order in a sentence of word numbers: does the model list it?"""
    model = kernels.LanguageModel(scorer.ngrams.blocks, scorer.ngrams.tables, 0.0, 0.0)
    order = min(len(model.tables), len(words))
    ngrams = (words[start : start + order] for start in range(len(words) - order + 1))
    return [bool(ngram.all()) and kernels.has_ngram(model, ngram) for ngram in ngrams]


def _found_in_ngrams(scorer: Scorer, alphabet: Alphabet, sentences: list[str]) -> set[str]:
    """The sentences whose every n-gram the model lists, where chance does not explain that."""
    units = [list(sentence) if scorer.bytes_mode else sentence.split() for sentence in sentences]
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
    backwards = [hit for each in units if len(each) >= _PHRASE_WORDS for hit in listed(each[::-1])]
    hit_rate = max(sum(hits) / (len(hits) + 10) for hits in (lacking, backwards))
    # Neighbouring n-grams overlap, so only every second one counts as new evidence.
    return {
        sentence
        for sentence, hits in zip(sentences, forwards, strict=True)
        if all(hits) and (hit_rate ** (len(hits) / 2) < _MOST_CHANCE or len(hits) == 1)
    }


def count_seen(scorer: Scorer, alphabet: Alphabet, transcripts: Iterable[str]) -> int:
    """Short sentences count only where the longer ones show that the set was in the text."""
    uses = Counter(filter(None, transcripts))
    seen = _found_in_ngrams(scorer, alphabet, list(uses))
    lengths = {sentence: len(_WORD.findall(sentence)) for sentence in uses}
    phrases = {sentence for sentence in uses if lengths[sentence] >= _PHRASE_WORDS}
    long = {sentence for sentence in uses if lengths[sentence] >= _LONG_WORDS}
    if len(seen & phrases) < max(2, len(phrases) / 2) and len(seen & long) < max(2, len(long) / 5):
        seen &= long
    return sum(uses[sentence] for sentence in seen)
