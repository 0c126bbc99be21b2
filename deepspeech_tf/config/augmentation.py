"""The options that vary the training clips."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class AugmentationOptions:
    """Augmentation (of the training clips only)"""

    augment: tuple[str, ...] = option(
        (), "Augmentations, each as name[key=value,...]: spec_augment, or any of DeepSpeech's. May be repeated."
    )
    speed_factors: tuple[str, ...] = option(
        (), "Play each clip at one of these speeds in each epoch, such as 0.9,1,1.1. Their features are cached."
    )
    encoded_stretch: float = option(
        0.0,
        "Lengthen or shorten a frozen encoder's cached outputs at random, by up to this share.",
        minimum=0,
        maximum=0.5,
    )
