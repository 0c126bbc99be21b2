"""A family of stock layers alone, which test_new_family.py adds to a copy of the package."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option
from deepspeech_tf.models.family import Family


@dataclass(frozen=True)
class Toy(Family):
    name = "toy"
    title = "Toy"
    size_flag = "--toy_width"
    defaults = {"feature_type": "logmel", "n_mels": 16, "feature_normalization": "band", "dropout_rate": 0.2}  # noqa: RUF012

    toy_width: int = option(16, "width of every layer.", minimum=2)

    def build(self, feature_size, num_classes, dropout):
        from deepspeech_tf.backend import keras
        from deepspeech_tf.models.layers import FrameMask, inputs

        features, lengths = inputs(feature_size)
        mask = FrameMask()(features, lengths)
        x = keras.layers.Dense(self.toy_width, name="projection")(features)
        x = keras.layers.BatchNormalization(momentum=0.5, name="projection.norm")(x, mask=mask)
        attention = keras.layers.MultiHeadAttention(
            2, self.toy_width // 2, dropout=dropout.dropout_rate, name="attention"
        )
        x += attention(x, x, attention_mask=keras.ops.expand_dims(mask, 1))
        x = keras.layers.LayerNormalization(name="attention.norm")(x)
        x = keras.layers.Dropout(dropout.dropout_rate)(x)
        logits = keras.layers.Dense(num_classes, dtype="float32", name="output")(x)
        return keras.Model((features, lengths), (logits, lengths))
