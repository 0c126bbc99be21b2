"""The options of `tune`, besides those of `train`."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option
from deepspeech_tf.config.scorer import MAX_WEIGHT
from deepspeech_tf.errors import UserError

SEARCH_TRIALS, WEIGHT_TRIALS = 20, 80


@dataclass(frozen=True)
class TuneOptions:
    """Tuning"""

    search_space: str = option(
        "", "YAML file of the training options to vary. Without it, the weights of the scorer are tuned.", path=True
    )
    algorithm: str = option(
        "random",
        "How --search_space is searched. hyperband stops poor trials early; bayesian learns from earlier ones.",
        choices=("random", "hyperband", "bayesian"),
    )
    objective: str = option(
        "",
        "The dev figure to lower. Default: in a search --best_by if given, else wer. For a scorer: wer and cer "
        "together, wer if its vocabulary is closed, and cer if it is of characters.",
        choices=("wer", "cer", "loss"),
    )
    n_trials: int | None = option(
        None,
        f"Settings to try. Default: {SEARCH_TRIALS} of --search_space, or {WEIGHT_TRIALS} sets of weights.",
        minimum=1,
        aliases=("max_trials",),
    )
    lm_alpha_max: float = option(5.0, "Largest lm_alpha to try. The smallest is 0.", above=0, maximum=MAX_WEIGHT)
    lm_beta_min: float = option(-3.0, "Smallest lm_beta to try.", minimum=-MAX_WEIGHT)
    lm_beta_max: float = option(5.0, "Largest lm_beta to try.", maximum=MAX_WEIGHT)

    def __post_init__(self) -> None:
        if self.lm_beta_min >= self.lm_beta_max:
            raise UserError(f"--lm_beta_max {self.lm_beta_max:g} must be above --lm_beta_min {self.lm_beta_min:g}.")
