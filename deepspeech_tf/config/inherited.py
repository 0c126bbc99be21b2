"""DeepSpeech's and Coqui STT's flags that do nothing here, each with the reason."""

from dataclasses import dataclass
from typing import Any

from deepspeech_tf.config.option import option


def _no_effect(default: Any, why: str) -> Any:
    return option(default, why, no_effect=True)


_SHUFFLED = "every epoch after the first is shuffled, by --random_seed."
_LM_OPTIMIZER = "it belongs to `tune`, which replaces DeepSpeech's lm_optimizer.py."


@dataclass(frozen=True)
class InheritedOptions:
    """Accepted from DeepSpeech and Coqui STT, with no effect here"""

    cache_for_epochs: int = _no_effect(0, "the feature cache renews a clip whenever its file changes.")
    dropout_rate4: float = _no_effect(0.0, "the LSTM has no dropout, as in DeepSpeech.")
    dropout_rate5: float = _no_effect(0.0, "layer 5's rate is --dropout_rate6, as in DeepSpeech.")
    lm_alpha_max: float = _no_effect(5.0, _LM_OPTIMIZER)
    lm_beta_max: float = _no_effect(5.0, _LM_OPTIMIZER)
    load_cudnn: bool = _no_effect(False, "every checkpoint loads on both GPU and CPU.")
    n_trials: int = _no_effect(2400, _LM_OPTIMIZER)
    normalize_sample_rate: bool = _no_effect(True, "audio is always resampled to the model's rate.")
    read_buffer: str = _no_effect("1MB", "each clip is read in one piece.")
    shuffle_batches: bool = _no_effect(False, _SHUFFLED)
    shuffle_buffer: int = _no_effect(1000, _SHUFFLED)
    shuffle_start: int = _no_effect(1, _SHUFFLED)
    use_allow_growth: bool = _no_effect(False, "GPU memory is always taken on demand.")
    vocab_file: str = _no_effect("", "the words come from the scorer.")
