"""All that comes before step 1: the checked corpus, and a model with its starting weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deepspeech_tf.backend import keras
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError
from deepspeech_tf.manifests.check import check_corpus, describe_set
from deepspeech_tf.manifests.corpus import Corpus, Listing
from deepspeech_tf.models.build import build_model, load_weights, named_weights
from deepspeech_tf.pipeline import Pipeline
from deepspeech_tf.runtime import Runtime
from deepspeech_tf.training.origin import Origin
from deepspeech_tf.training.progress import Progress
from deepspeech_tf.training.step import TrainStep


@dataclass
class Setup:
    config: Config
    runtime: Runtime
    spec: ModelSpec
    corpus: Corpus
    pipeline: Pipeline
    model: keras.Model
    step: TrainStep
    progress: Progress

    def thaw_if_due(self) -> bool:
        """Swap in a step that trains every layer, once --freeze_epochs are over."""
        if self.step.frozen == _frozen_layers(self.model, self.config, self.progress):
            return False
        state = self.step.optimizer.state
        self.step = TrainStep(self.model, self.runtime.strategy, self.config.training)
        log.info("From here on, %s train too.", ", ".join(self.step.optimizer.load(state)))
        return True


def _frozen_layers(model: keras.Model, config: Config, progress: Progress) -> tuple[str, ...]:
    options = config.transfer
    if options.freeze_epochs and progress.epoch >= progress.frozen_since + options.freeze_epochs:
        return ()
    return tuple(layer.name for layer in model.layers[: options.freeze_source_layers])


def prepare(config: Config, listings: Sequence[Listing], runtime: Runtime, origin: Origin, folder: Path) -> Setup:
    """`folder` is where skipped clips are listed."""
    spec, progress = origin.spec, origin.progress
    pipeline = Pipeline(spec, config.data)
    corpus = check_corpus(
        listings,
        spec.alphabet,
        spec.features,
        config.data,
        alphabet_is_fixed=origin.alphabet_is_fixed,
        folder=folder,
    )
    for clips in corpus.sets:
        log.info("%s", describe_set(clips))
    weights = origin.resumed.model.weights if origin.resumed else None
    with runtime.strategy.scope():
        model = build_model(spec, weights, config.dropout, config.training.random_seed)
    log.info(
        "Network: DeepSpeech, width %d%s, %d outputs, %s weights.",
        *(spec.model.n_hidden, " with layer norm" * spec.model.layer_norm),
        *(spec.alphabet.num_classes, f"{model.count_params():,}"),
    )
    freezing = [config.transfer.freeze_source_layers, config.transfer.freeze_epochs]
    if freezing != progress.freezing:
        progress.freezing, progress.frozen_since = freezing, progress.epoch
    frozen = _frozen_layers(model, config, progress)
    if len(frozen) + progress.dropped_layers > len(model.layers):
        raise UserError(
            f"--freeze_source_layers {len(frozen)} would freeze a layer that --drop_source_layers "
            f"{progress.dropped_layers} starts afresh. Freeze at most {len(model.layers) - progress.dropped_layers}."
        )
    if origin.transfer:
        variables: dict[str, Any] = named_weights(model)
        fresh = {name: np.asarray(variable) for name, variable in variables.items()}
        load_weights(model, origin.transfer.weights(fresh, spec.alphabet))
        log.info("%s", origin.transfer.table(fresh, spec.alphabet, frozen, config.transfer.freeze_epochs))
    elif frozen:
        log.info("Frozen: %s.", ", ".join(frozen))
    step = TrainStep(model, runtime.strategy, config.training, frozen)
    if origin.resumed and (thawed := step.optimizer.load(origin.resumed.optimizer)):
        log.info("%s were frozen until now, so their optimiser state starts afresh.", ", ".join(thawed))
    return Setup(config, runtime, spec, corpus, pipeline, model, step, progress)
