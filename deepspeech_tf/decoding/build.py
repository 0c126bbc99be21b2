"""Decoding options -> a decoder."""

from deepspeech_tf.config.inference import CLOSED_BEAM_WIDTH, OPEN_BEAM_WIDTH, DecodingOptions
from deepspeech_tf.config.scorer import Weights
from deepspeech_tf.console import log
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.errors import UserError

_WEIGHT_FLAGS = tuple(f"lm_{name}" for name in Weights._fields)


def _warn_unused(options: DecodingOptions, names: tuple[str, ...], when: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(DecodingOptions(), name):
            log.warning("--%s has no effect %s.", name, when)


def build_decoder(options: DecodingOptions, alphabet: Alphabet) -> Decoder:
    """Greedy unless a scorer, a beam width or hot words are given. Raises UserError for a scorer that cannot serve."""
    if options.greedy:
        _warn_unused(
            options, ("scorer_path", "scorer_text", "hot_words", "beam_width", *_WEIGHT_FLAGS), "with --greedy"
        )
        return GreedyDecoder(alphabet)
    if not options.scorer_path:
        _warn_unused(options, _WEIGHT_FLAGS, "without a scorer")
        if options.beam_width is None and not options.hot_words:
            _warn_unused(options, ("cutoff_prob", "cutoff_top_n"), "without a scorer or --beam_width")
            return GreedyDecoder(alphabet)
    if options.cutoff_prob == 1:
        _warn_unused(options, ("cutoff_top_n",), "without a --cutoff_prob below 1")

    # Imported here, since greedy decoding should not wait for Numba.
    from deepspeech_tf.decoding.beam import BeamDecoder
    from deepspeech_tf.decoding.hot_words import read_hot_words
    from deepspeech_tf.decoding.lm.load import load_scorer

    hot_words = read_hot_words(options.hot_words, alphabet)
    scorer = load_scorer(options.scorer_path, alphabet) if options.scorer_path else None
    is_closed = scorer is not None and scorer.letters is None
    if is_closed:
        _warn_unused(options, _WEIGHT_FLAGS[2:], "on a scorer with a closed vocabulary")
    width = options.beam_width or (CLOSED_BEAM_WIDTH if is_closed else OPEN_BEAM_WIDTH)
    typed = {name: value for name in Weights._fields if (value := getattr(options, f"lm_{name}")) is not None}
    weights = scorer.weights._replace(**typed) if scorer else None
    decoder = BeamDecoder(alphabet, width, scorer, weights, options.cutoff_prob, options.cutoff_top_n, hot_words)
    if unknown := decoder.unknown_words(hot_words):
        raise UserError(
            f"--hot_words: {options.scorer_path} has a closed vocabulary, which lacks {', '.join(unknown)}. "
            "Leave that out, or make a scorer with build_scorer, which can spell new words."
        )
    return decoder
