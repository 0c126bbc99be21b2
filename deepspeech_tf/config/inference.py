"""Options of testing and decoding."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option
from deepspeech_tf.config.scorer import MAX_WEIGHT, Weights
from deepspeech_tf.errors import UserError

OPEN_BEAM_WIDTH, CLOSED_BEAM_WIDTH, MAX_BEAM_WIDTH = 128, 1024, 100_000
HOT_WORD_BOOST = 6.0


@dataclass(frozen=True)
class TestOptions:
    """Testing"""

    __test__ = False  # not a test case, despite its name

    test_batch_size: int = option(1, "Clips in a test batch.", minimum=1)
    report_count: int = option(5, "Clips to show of the best, the median and the worst.", minimum=0)
    test_output_file: str = option("", "Write every test clip's result to this JSON file.", path=True)
    one_shot_infer: str = option("", "At the end, print the transcript of this audio file.", path=True)


@dataclass(frozen=True)
class DecodingOptions:
    """Decoding"""

    scorer_path: str = option(
        "",
        "Language model for beam search: a .scorer or an ARPA file. Default: the run's own, if train kept one.",
        path=True,
        aliases=("scorer",),
    )
    scorer_text: tuple[str, ...] = option(
        (), "More text for the scorer that train builds from its transcripts: word lists, books, tables.", path=True
    )
    greedy: bool = option(False, "Take each frame's likeliest label, with no scorer. train then builds none.")
    hot_words: str = option(
        "",
        f'Names to favour, as in "okemba,lake tele:10". The number is a boost, by default {HOT_WORD_BOOST:g}.',
        joined_by=",",
    )
    beam_width: int | None = option(
        None,
        f"Width of the beam search. Default: {OPEN_BEAM_WIDTH}, or {CLOSED_BEAM_WIDTH} for a scorer with a closed "
        "vocabulary. With no scorer and no hot words, greedy decoding.",
        minimum=1,
    )
    lm_alpha: float | None = option(None, "Weight of the language model. Default: the scorer's.", minimum=0)
    lm_beta: float | None = option(None, "Bonus for each word. Default: the scorer's.")
    lm_letter_alpha: float | None = option(None, "Weight of the model of letters. Default: the scorer's.", minimum=0)
    lm_letter_beta: float | None = option(None, "Bonus for each letter. Default: the scorer's.")
    lm_unknown: float | None = option(
        None, "Logarithm of the share of new words; the lower, the fewer are written. Default: the scorer's."
    )
    cutoff_prob: float = option(
        1.0, "In each frame, try only the likeliest labels up to this total probability.", above=0, maximum=1
    )
    cutoff_top_n: int = option(300, "With --cutoff_prob below 1, try at most this many labels.", minimum=1)

    def __post_init__(self) -> None:
        if (self.beam_width or 0) > MAX_BEAM_WIDTH:
            raise UserError(f"--beam_width must be at most {MAX_BEAM_WIDTH:,}. Over {CLOSED_BEAM_WIDTH} seldom helps.")
        for name in Weights._fields:
            if abs(getattr(self, f"lm_{name}") or 0) > MAX_WEIGHT:
                raise UserError(f"--lm_{name} is far too large. Useful values lie between -5 and 5.")
