"""The end of `train`: build a scorer from the training text, tune it on the dev set, and keep it if it helps."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.inference import OPEN_BEAM_WIDTH
from deepspeech_tf.config.scorer import ScorerOptions
from deepspeech_tf.config.tune import TuneOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding import run, tuning
from deepspeech_tf.decoding.beam import BeamDecoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.decoding.lm.build import from_corpus
from deepspeech_tf.decoding.lm.corpus import Transcripts, read_corpus
from deepspeech_tf.decoding.lm.scorer import Tuning, put_weights, read_scorer
from deepspeech_tf.decoding.seen import PHRASE_WORDS
from deepspeech_tf.decoding.spacing import count_words
from deepspeech_tf.errors import ProtectedFile, UserError

_FEWEST_WORDS, _HIGHEST_CER = 50, 0.6  # of the dev set
_SEARCH = TuneOptions(n_trials=48, lm_beta_min=-20, lm_beta_max=20)  # `train` has no flags to widen the range


def tuned_for(path: Path) -> str:
    """The fingerprint in a run's scorer, or "" for any other file."""
    with contextlib.suppress(UserError):
        return run.tuning_of(path).checkpoint
    return ""


KIND = files.Kind("run scorer", is_unrecorded_ours=lambda path: bool(tuned_for(path)))


def build(
    transcripts: list[str], texts: tuple[str, ...], held_out: Iterable[str], alphabet: Alphabet, rules: TextOptions
) -> bytearray:
    """An untuned scorer's file. It has no sentence of `held_out`, but for those so short that any text has them."""
    options, phrases = ScorerOptions(text=texts), (each for each in held_out if count_words(each) >= PHRASE_WORDS)
    corpus = read_corpus(options, alphabet, rules, Transcripts("The training text", transcripts), phrases)
    log.info("Building a scorer from %s.", count(corpus.sentences, "sentence"))
    return from_corpus(corpus, options, alphabet, quiet=True)[1]


def why_useless(dev: tuning.Clips, alphabet: Alphabet) -> str:
    """Why no scorer is worth trying, or ""."""
    if sum(count_words(text) for text, _ in dev) < _FEWEST_WORDS:
        return f"to see whether one helps takes {_FEWEST_WORDS} words of dev clips that the model was not trained on"
    cer = tuning.error_rates(dev, GreedyDecoder(alphabet)).cer
    if cer > _HIGHEST_CER:
        return f"at a dev CER of {cer:.0%}, the model does not yet spell well enough"
    return "" if cer else "the model makes no error on the dev set"


def tuning_for(checkpoint: str, dev: tuning.Clips, decoder: BeamDecoder, choice: tuning.Choice) -> Tuning:
    if decoder.lexicon.by_character:  # DeepSpeech's clients cannot use such a scorer
        return Tuning(checkpoint)
    closed = tuning.error_rates(dev, decoder.variant(choice.new, OPEN_BEAM_WIDTH, closed=True))
    return Tuning(checkpoint, tuning.improves(closed, choice.greedy, choice.objective))


def keep_if_it_helps(content: bytearray, path: Path, checkpoint: str, dev: tuning.Clips, alphabet: Alphabet) -> None:
    """Tune the scorer for the weights with the fingerprint `checkpoint`. It takes the place of any earlier one."""
    scorer = read_scorer(content, str(path))
    decoder = BeamDecoder(alphabet, OPEN_BEAM_WIDTH, scorer)
    choice = tuning.choose(dev, decoder, _SEARCH)
    figures = f"dev {choice.after} with it, and {choice.greedy} without"
    if not choice.helps:
        files.remove(path, KIND)
        log.info("The scorer does not help, so the run decodes greedily: %s.", figures)
        return
    tuned = tuning_for(checkpoint, dev, decoder, choice)
    try:
        with files.atomic_write(path, KIND) as file:
            file.write(content)
            put_weights(file, scorer, choice.new, tuned)
    except ProtectedFile:
        log.warning("%s %s, so the run's new scorer is not stored.", path, files.why_protected(path, KIND))
        return
    log.info("Kept the scorer as %s: %s. evaluate and transcribe use it; --greedy turns it off.", path, figures)
