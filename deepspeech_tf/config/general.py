"""Options that every command takes."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class GeneralOptions:
    """General"""

    config: str = option("", "YAML file of options, or a recipe's name. Typed flags override it.", path=True)
    log_level: int = option(
        1, "0 debug, with TensorFlow's own log; 1 notices; 2 warnings; 3 errors.", minimum=0, maximum=3
    )
    show_progressbar: bool = option(True, "Draw progress bars on a terminal. Otherwise print plain lines.")
