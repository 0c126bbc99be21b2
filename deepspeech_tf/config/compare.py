"""The option that makes `evaluate` compare two runs."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class CompareOptions:
    """Comparing"""

    compare: tuple[str, ...] = option(
        (),
        "Say whether two models differ. Each is a run, or a stored --test_output_file. "
        "--checkpoint_dir, if given, is the first.",
        path=True,
    )
