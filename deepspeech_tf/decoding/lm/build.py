"""Text or an ARPA model -> a .scorer file."""

from deepspeech_tf import files
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.scorer import (
    CHARACTER_WEIGHTS,
    CLOSED_WEIGHTS,
    LARGE_TEXT_WORDS,
    OPEN_WEIGHTS,
    ScorerOptions,
    Weights,
)
from deepspeech_tf.console import count, log
from deepspeech_tf.data.alphabet import Alphabet, typed_alphabet
from deepspeech_tf.decoding.lm import arpa, letters
from deepspeech_tf.decoding.lm.corpus import Corpus, read_corpus
from deepspeech_tf.decoding.lm.estimate import estimate
from deepspeech_tf.decoding.lm.load import arpa_for
from deepspeech_tf.decoding.lm.ngrams import TELLING_ORDER, NgramModel
from deepspeech_tf.decoding.lm.scorer import SCORER_FILE, write_scorer
from deepspeech_tf.errors import UserError

_ARPA_UNKNOWN = -4.0  # an ARPA file does not say how often its text met a new word


def _weights(options: ScorerOptions, speller: letters.Models, unknown: float) -> Weights:
    weights = CLOSED_WEIGHTS
    if speller.letters:
        weights = OPEN_WEIGHTS if speller.pairs else CHARACTER_WEIGHTS
        weights = weights._replace(unknown=round(weights.unknown + unknown, 3))
    typed = {"alpha": options.default_alpha, "beta": options.default_beta}
    return weights._replace(**{name: value for name, value in typed.items() if value is not None})


def from_corpus(
    corpus: Corpus, options: ScorerOptions, alphabet: Alphabet, quiet: bool = False
) -> tuple[NgramModel, bytearray]:
    """The words' model, and the scorer's file."""
    unit = "character" if alphabet.bytes_mode else "word"
    prune_count = options.prune_count or 0
    if options.prune_count is None and corpus.running_words > LARGE_TEXT_WORDS and options.arpa_order > 2:
        fix = "" if quiet else " --prune_count 0 keeps them."
        log.info("Leaving out sequences of 3 or more %ss that occur once.%s", unit, fix)
        prune_count = 1
    model = estimate(corpus.words, corpus.tokens, options.arpa_order, prune_count, quiet)
    hides_sentences = prune_count or options.arpa_order < TELLING_ORDER or alphabet.bytes_mode
    speller = letters.Models() if options.closed_vocabulary else letters.of_text(corpus.words, corpus.tokens, alphabet)
    weights = _weights(options, speller, letters.unknown_share(corpus.tokens))
    return model, write_scorer(model, alphabet, weights, corpus.sentence_hashes if hides_sentences else None, *speller)


def build_scorer(options: ScorerOptions, text_options: TextOptions) -> NgramModel:
    """Write `options.output`, and return the model that is in it."""
    if bool(options.text) == bool(options.arpa):
        raise UserError("Give either --text, files of sentences, or --arpa, an n-gram model.")
    if not options.output:
        raise UserError("Say where to write the scorer, as in --output my.scorer.")
    files.require_writable(options.output, "output", folder=False, kind=SCORER_FILE)
    alphabet = typed_alphabet(text_options)
    if alphabet is None:
        raise UserError(
            "A scorer fits one alphabet. Give the model's with --alphabet_config_path, or --bytes_output_mode."
        )

    if options.arpa:
        if not arpa.is_arpa(options.arpa):
            raise UserError(f"{options.arpa} is not an ARPA file in UTF-8. Give plain text as --text.")
        model = arpa_for(options.arpa, alphabet, text_options)
        speller = letters.Models() if options.closed_vocabulary else letters.of_vocabulary(model.words, alphabet)
        content = write_scorer(model, alphabet, _weights(options, speller, _ARPA_UNKNOWN), None, *speller)
    else:
        corpus = read_corpus(options, alphabet, text_options)
        unit = "character" if alphabet.bytes_mode else "word"
        log.info("Read %s with %s.", count(corpus.sentences, "sentence"), count(corpus.running_words, unit))
        model, content = from_corpus(corpus, options, alphabet)

    with files.atomic_write(options.output, SCORER_FILE) as file:
        file.write(content)
    return model
