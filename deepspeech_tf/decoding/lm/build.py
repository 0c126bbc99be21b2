"""Text or an ARPA model -> a .scorer file."""

import os

from deepspeech_tf import files
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.scorer import LARGE_TEXT_WORDS, ScorerOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.alphabet import typed_alphabet
from deepspeech_tf.decoding.lm import arpa, kenlm
from deepspeech_tf.decoding.lm.corpus import read_corpus
from deepspeech_tf.decoding.lm.estimate import estimate
from deepspeech_tf.decoding.lm.lines import first_bytes
from deepspeech_tf.decoding.lm.load import arpa_for
from deepspeech_tf.decoding.lm.ngrams import NgramModel
from deepspeech_tf.decoding.lm.scorer import is_bare_kenlm, write_scorer
from deepspeech_tf.errors import UserError


def _check_output(path: str) -> None:
    if not path:
        raise UserError("Say where to write the scorer, as in --output my.scorer.")
    files.require_writable(path, "output", folder=False)
    if os.path.isfile(path) and (first_bytes(path, len(kenlm.MAGIC)) not in (b"", kenlm.MAGIC) or is_bare_kenlm(path)):
        raise UserError(f"--output {path} exists and is not a scorer. Choose another name, or delete it first.")


def build_scorer(options: ScorerOptions, text_options: TextOptions) -> NgramModel:
    """Write `options.output`, and return the model that is in it."""
    if bool(options.text) == bool(options.arpa):
        raise UserError("Give either --text, a file with one sentence a line, or --arpa, an n-gram model.")
    _check_output(options.output)
    alphabet = typed_alphabet(text_options)
    if alphabet is None:
        raise UserError(
            "A scorer fits one alphabet. Give the model's with --alphabet_config_path, or --bytes_output_mode."
        )

    if options.arpa:
        first_bytes(options.arpa, 1)
        if not arpa.is_arpa(options.arpa):
            raise UserError(f"{options.arpa} is not an ARPA file in UTF-8. Give plain text as --text.")
        model = arpa_for(options.arpa, alphabet)
    else:
        corpus = read_corpus(options.text, alphabet, text_options.normalize_text, options.top_k)
        unit = "character" if alphabet.bytes_mode else "word"
        log.info("Read %s with %s.", count(corpus.sentences, "sentence"), count(corpus.running_words, unit))
        prune_count = options.prune_count or 0
        if options.prune_count is None and corpus.running_words > LARGE_TEXT_WORDS and options.arpa_order > 2:
            log.info("Leaving out sequences of 3 or more %ss that occur once. --prune_count 0 keeps them.", unit)
            prune_count = 1
        model = estimate(corpus.words, corpus.tokens, options.arpa_order, prune_count)

    with files.atomic_write(options.output) as file:
        file.writelines(write_scorer(model, alphabet, options.default_alpha, options.default_beta))
    return model
