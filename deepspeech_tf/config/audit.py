"""The options of `audit`."""

from dataclasses import dataclass

from deepspeech_tf.config.option import AUTO, option


@dataclass(frozen=True)
class AuditOptions:
    """Audit"""

    output: str = option(
        "suspects.csv", "The clips, most doubtful first. A page to listen on is written beside it, as .html.", path=True
    )
    page_clips: int = option(100, "Clips on that page. 0: write no page.", minimum=0, maximum=1000)
    folds: int = option(
        AUTO,
        "Split the clips into N parts, and judge each by a model that is trained on the others. "
        "1: judge by the model as it is. auto: 2 if it was trained on any of the clips, else 1.",
        minimum=1,
        maximum=20,
        auto=True,
    )
    fold_epochs: int = option(AUTO, "Epochs for each of --folds. auto: by the amount of speech.", minimum=1, auto=True)
