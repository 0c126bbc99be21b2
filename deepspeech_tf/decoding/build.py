"""Decoding options -> a decoder."""

from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.scorer import MAX_WEIGHT
from deepspeech_tf.console import log
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.errors import UserError

DEFAULT_BEAM_WIDTH = 1024
MAX_BEAM_WIDTH = 100_000


def _warn_unused(options: DecodingOptions, names: tuple[str, ...], without: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(DecodingOptions(), name):
            log.warning("--%s has no effect without %s.", name, without)


def build_decoder(options: DecodingOptions, alphabet: Alphabet) -> Decoder:
    """Greedy unless a scorer or a beam width is given. Raises UserError for a scorer that cannot serve."""
    if options.greedy:
        return GreedyDecoder(alphabet)
    if not options.scorer_path:
        _warn_unused(options, ("lm_alpha", "lm_beta"), "--scorer_path")
        if options.beam_width is None:
            _warn_unused(options, ("cutoff_prob", "cutoff_top_n"), "--scorer_path or --beam_width")
            return GreedyDecoder(alphabet)
    if options.cutoff_prob == 1:
        _warn_unused(options, ("cutoff_top_n",), "a --cutoff_prob below 1")
    width = options.beam_width or DEFAULT_BEAM_WIDTH
    if width > MAX_BEAM_WIDTH:
        raise UserError(f"--beam_width must be at most {MAX_BEAM_WIDTH:,}. The usual is {DEFAULT_BEAM_WIDTH}.")
    if max(options.lm_alpha or 0, abs(options.lm_beta or 0)) > MAX_WEIGHT:
        raise UserError("--lm_alpha or --lm_beta is far too large. Useful values lie between 0 and 5.")

    # Imported here, since greedy decoding should not wait for Numba.
    from deepspeech_tf.decoding.beam import BeamDecoder
    from deepspeech_tf.decoding.lm.load import load_scorer

    scorer = load_scorer(options.scorer_path, alphabet) if options.scorer_path else None
    return BeamDecoder(
        alphabet, width, scorer, options.lm_alpha, options.lm_beta, options.cutoff_prob, options.cutoff_top_n
    )
