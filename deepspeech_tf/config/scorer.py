"""The options of build_scorer, named as in DeepSpeech's generate_lm.py and generate_scorer_package."""

from dataclasses import dataclass
from typing import NamedTuple

from deepspeech_tf.config.option import option

# For an ARPA file, which stores none: those of DeepSpeech 0.9's English scorer, to two decimals.
DEFAULT_ALPHA, DEFAULT_BETA = 0.93, 1.18
MAX_WEIGHT = 1000  # of alpha and beta, whose useful values lie between 0 and 5
LARGE_TEXT_WORDS = 1_000_000


class Weights(NamedTuple):
    """Of a scorer. Each has the flag --lm_NAME. A closed vocabulary uses only the first two."""

    alpha: float
    beta: float
    letter_alpha: float = 0.0
    letter_beta: float = 0.0
    unknown: float = 0.0


# What `tune` finds for small texts lies around these. `unknown` is added to the share that the text suggests.
CLOSED_WEIGHTS = Weights(0.5, 1.0)
OPEN_WEIGHTS = Weights(0.85, -1.5, 0.3, 0.8, -1.0)
CHARACTER_WEIGHTS = Weights(0.5, 0.0, 0.15, 1.0)  # for any scorer that can spell, but has no model of pairs


@dataclass(frozen=True)
class ScorerOptions:
    """Scorer"""

    text: tuple[str, ...] = option(
        (),
        "Prose, lists of sentences, tables or CSVs of clips, plain or compressed.",
        path=True,
        aliases=("input_txt",),
    )
    exclude_files: tuple[str, ...] = option(
        (), "Leave the sentences of these files, such as dev.csv and test.csv, out of --text.", path=True
    )
    arpa: str = option("", "An ARPA model to package, in place of --text.", path=True)
    output: str = option("", "The .scorer file to write.", path=True, aliases=("package",))
    closed_vocabulary: bool = option(
        False, "Write only the words of the text, as DeepSpeech's clients do. By default new words are spelt out."
    )
    keep_spaces: bool = option(
        False, "In bytes mode, model the spaces of Chinese or Thai text, which are otherwise left to the network."
    )
    arpa_order: int = option(5, "Length of the longest word sequences.", minimum=2, maximum=6)
    top_k: int = option(500_000, "Keep only this many words, the most frequent.", minimum=1)
    prune_count: int | None = option(
        None,
        "Leave out sequences of 3 or more words that occur at most this often. "
        f"Default: 1 for a text of over {LARGE_TEXT_WORDS:,} words, else 0.",
        minimum=0,
    )
    default_alpha: float | None = option(
        None,
        f"Weight of the language model, stored in the scorer. Default: {OPEN_WEIGHTS.alpha:g}; "
        f"{CHARACTER_WEIGHTS.alpha:g} for a scorer of characters; {CLOSED_WEIGHTS.alpha:g} with --closed_vocabulary.",
        minimum=0,
        maximum=MAX_WEIGHT,
        aliases=("lm_alpha",),
    )
    default_beta: float | None = option(
        None,
        f"Bonus for each word, stored in the scorer. Default: {OPEN_WEIGHTS.beta:g}; {CHARACTER_WEIGHTS.beta:g} for a "
        f"scorer of characters; {CLOSED_WEIGHTS.beta:g} with --closed_vocabulary.",
        minimum=-MAX_WEIGHT,
        maximum=MAX_WEIGHT,
        aliases=("lm_beta",),
    )
