"""Options of testing and decoding."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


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
    beam_width: int | None = option(
        None, "Width of the beam search. Default: 1024 with a scorer, else greedy decoding.", minimum=1
    )
    lm_alpha: float | None = option(None, "Weight of the language model. Default: the scorer's.", minimum=0)
    lm_beta: float | None = option(None, "Bonus for each word. Default: the scorer's.")
    cutoff_prob: float = option(
        1.0, "In each frame, try only the likeliest labels up to this total probability.", above=0, maximum=1
    )
    cutoff_top_n: int = option(300, "With --cutoff_prob below 1, try at most this many labels.", minimum=1)
