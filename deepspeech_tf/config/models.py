"""Options of the network. Its sizes are gathered from the families, each of which declares its own."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from deepspeech_tf.config.option import option
from deepspeech_tf.models.families import FAMILIES
from deepspeech_tf.models.family import Family


def model_defaults(model: str) -> dict[str, Any]:
    """The defaults that a value of --model brings: its published sizes, features and dropout."""
    family = FAMILIES[model]
    return {**family.defaults, **{field.name: field.default for field in dataclasses.fields(family)}}


def _size_flags() -> list[tuple[str, Any, Any]]:
    """A field for each family's sizes, whose help starts with the families that heed it."""
    declared = [field for family in FAMILIES.values() for field in dataclasses.fields(family) if field.metadata]
    flags = {}
    for field in declared:
        heeding = [family for family in FAMILIES.values() if field.name in family.flags()]
        users = ", ".join(
            dict.fromkeys("Pretrained encoders" if each.is_pretrained else each.title for each in heeding)
        )
        rules: dict[str, Any] = {**field.metadata, "help": f"{users}: {field.metadata['help']}"}
        flags[field.name] = (field.name, field.type, option(field.default, **rules))
    return list(flags.values())


@dataclass(frozen=True)
class _ModelChoice:
    model: str = option(
        "deepspeech1",
        "The network. Each brings its published sizes and features as defaults. A pretrained encoder is chosen by "
        "--load_checkpoint_dir.",
        choices=tuple(FAMILIES),
    )

    def __post_init__(self) -> None:
        _ = self.family  # which checks its sizes

    @property
    def family(self) -> Family:
        kind = FAMILIES[self.model]
        return kind(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(kind) if hasattr(self, field.name)}
        )


if TYPE_CHECKING:
    ModelOptions = _ModelChoice
else:
    ModelOptions = dataclasses.make_dataclass("ModelOptions", _size_flags(), bases=(_ModelChoice,), frozen=True)
    ModelOptions.__doc__ = "Network (a checkpoint remembers these)"


@dataclass(frozen=True)
class DropoutOptions:
    """Dropout"""

    dropout_rate: float = option(
        0.05, "After each hidden layer. The published Jasper's upper layers get up to twice this.", minimum=0, below=1
    )
    dropout_rate2: float = option(-1.0, "DeepSpeech 1: after layer 2. Negative: --dropout_rate.", below=1)
    dropout_rate3: float = option(-1.0, "DeepSpeech 1: after layer 3. Negative: --dropout_rate.", below=1)
    dropout_rate6: float = option(-1.0, "DeepSpeech 1: after layer 5. Negative: --dropout_rate.", below=1)
