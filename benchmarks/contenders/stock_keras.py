"""Trains DeepSpeech's network on our batches with Keras's own layers, loss and `fit`: python stock_keras.py FOLDER"""

import functools
import os
import sys
import time
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import tensorflow as tf

import turns


def build(job: dict[str, Any]) -> keras.Model:
    width, layers = job["model"]["n_hidden"], keras.layers

    def hidden(layer: keras.Layer) -> list[keras.Layer]:
        return [layer, layers.ReLU(job["model"]["relu_clip"]), layers.Dropout(job["dropout_rate"])]

    return keras.Sequential(
        [
            keras.Input((None, job["feature_size"])),
            *hidden(layers.Conv1D(width, 2 * job["context_frames"] + 1, padding="same")),
            *hidden(layers.Dense(width)),
            *hidden(layers.Dense(width)),
            layers.LSTM(width, return_sequences=True, recurrent_initializer="glorot_uniform"),
            *hidden(layers.Dense(width)),
            layers.Dense(job["classes"]),
        ]
    )


def run(folder: Path) -> None:
    job, model = turns.read_job(folder, keras.Model.count_params, build)
    model.compile(keras.optimizers.Adam(job["optimizer"]["learning_rate"]), keras.losses.CTC())
    signature = tf.TensorSpec([None, None, job["feature_size"]]), tf.TensorSpec([None, None], tf.int32)
    while True:
        # Keras's loss takes 0 as the blank and as padding.
        batches = [
            (features, (labels + 1) * tf.sequence_mask(label_lengths, labels.shape[1], tf.int32))
            for features, _, labels, label_lengths in turns.read_batches(folder)
        ]
        dataset = tf.data.Dataset.from_generator(functools.partial(iter, batches), output_signature=signature)
        started = time.perf_counter()
        history = model.fit(dataset.apply(tf.data.experimental.assert_cardinality(len(batches))), verbose=0)
        turns.end_turn(time.perf_counter() - started, loss=history.history["loss"][0])


if __name__ == "__main__":
    run(Path(sys.argv[1]))
