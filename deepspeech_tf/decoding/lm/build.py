"""Text or an ARPA model -> a .scorer file."""

from deepspeech_tf import files
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.scorer import LARGE_TEXT_WORDS, ScorerOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.alphabet import typed_alphabet
from deepspeech_tf.decoding.lm import arpa
from deepspeech_tf.decoding.lm.corpus import read_corpus
from deepspeech_tf.decoding.lm.estimate import estimate
from deepspeech_tf.decoding.lm.load import arpa_for
from deepspeech_tf.decoding.lm.ngrams import TELLING_ORDER, NgramModel
from deepspeech_tf.decoding.lm.scorer import SCORER_FILE, write_scorer
from deepspeech_tf.errors import UserError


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

    sentence_hashes = None
    if options.arpa:
        if not arpa.is_arpa(options.arpa):
            raise UserError(f"{options.arpa} is not an ARPA file in UTF-8. Give plain text as --text.")
        model = arpa_for(options.arpa, alphabet, text_options)
    else:
        corpus = read_corpus(options, alphabet, text_options)
        unit = "character" if alphabet.bytes_mode else "word"
        log.info("Read %s with %s.", count(corpus.sentences, "sentence"), count(corpus.running_words, unit))
        prune_count = options.prune_count or 0
        if options.prune_count is None and corpus.running_words > LARGE_TEXT_WORDS and options.arpa_order > 2:
            log.info("Leaving out sequences of 3 or more %ss that occur once. --prune_count 0 keeps them.", unit)
            prune_count = 1
        model = estimate(corpus.words, corpus.tokens, options.arpa_order, prune_count)
        if prune_count or options.arpa_order < TELLING_ORDER or alphabet.bytes_mode:
            sentence_hashes = corpus.sentence_hashes

    with files.atomic_write(options.output, SCORER_FILE) as file:
        file.writelines(write_scorer(model, alphabet, options.default_alpha, options.default_beta, sentence_hashes))
    return model
