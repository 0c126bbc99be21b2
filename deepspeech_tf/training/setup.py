"""Everything that comes before step 1: the checked corpus, and a network with its initial weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deepspeech_tf import preflight
from deepspeech_tf.backend import keras
from deepspeech_tf.checkpoints.pretrained.base import BaseWeights
from deepspeech_tf.checkpoints.stored import ModelSpec, layer_of
from deepspeech_tf.config.checkpoints import TransferOptions
from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.console import duration, log
from deepspeech_tf.data.batching import Plan
from deepspeech_tf.data.encoded_pipeline import EncodedPipeline
from deepspeech_tf.data.manifests.check import check_corpus, describe_set
from deepspeech_tf.data.manifests.corpus import ClipSet, Corpus
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.data.pipeline import Pipeline
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.build import build_model, count_parameters, layer_names, load_weights, named_weights
from deepspeech_tf.training.batch_size import requested_batches
from deepspeech_tf.training.batches import BatchConfig
from deepspeech_tf.training.encoding import cache_for
from deepspeech_tf.training.progress import Progress
from deepspeech_tf.training.resume import InitialState
from deepspeech_tf.training.step import TrainStep

_MIN_EPOCHS, _MAX_EPOCHS = 20, 150  # for --train_hours


@dataclass
class Setup:
    """The parts of a run. Every process of a cluster has its own."""

    config: Config  # with the network's defaults and the number of epochs filled in
    spec: ModelSpec
    corpus: Corpus
    pipeline: Pipeline
    network: keras.Model  # all of it. The step gets only what lies above any layers whose outputs are cached
    parameters: int  # frozen ones included
    step: TrainStep
    batches: BatchConfig
    progress: Progress

    @property
    def train_clips(self) -> ClipSet:
        return self.corpus.with_role("train")[0]

    @property
    def validation_sets(self) -> list[ClipSet]:
        return self.corpus.with_role("dev", "metrics")

    @property
    def last_epoch(self) -> int:
        return self.progress.run_start_epoch + self.config.training.epochs

    @property
    def epochs_remain(self) -> bool:
        return self.progress.epoch < self.last_epoch and not self.progress.stopped_early

    @property
    def should_unfreeze(self) -> bool:
        return bool(self.step.frozen) and not _frozen_layers(self.network, self.config.transfer, self.progress)

    @property
    def published_layers(self) -> Sequence[str]:
        """Those that this run leaves as they were published. They are never saved, sent or loaded again."""
        return self.spec.base.layers if self.spec.base else ()

    @property
    def own_weights(self) -> dict[str, Any]:
        weights = named_weights(self.network).items()
        return {name: variable for name, variable in weights if layer_of(name) not in self.published_layers}

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        load_weights(self.network, weights, leave=self.published_layers)

    def plan_epoch(self, epoch: int) -> tuple[ClipSet, Plan]:
        """The clips at this epoch's speeds, and the indices of each update. They are the same on every worker."""
        seed = self.config.training.random_seed
        clips = self.pipeline.for_epoch(self.train_clips, seed, epoch)
        return clips, self.batches.plan(clips, seed, epoch)


def usable_clips(
    options: DataOptions,
    listings: Sequence[Listing],
    spec: ModelSpec,
    alphabet_is_fixed: bool = True,
    folder: Path = Path(),
) -> Corpus:
    """`folder` is where skipped clips are listed."""
    corpus = check_corpus(
        listings,
        spec.alphabet,
        spec.features,
        options,
        alphabet_is_fixed=alphabet_is_fixed,
        folder=folder,
        family=spec.family,
    )
    for clips in corpus.sets:
        log.info("%s", describe_set(clips))
    return corpus


def prepare(
    config: Config, listings: Sequence[Listing], runtime: Runtime, initial: InitialState, folder: Path
) -> Setup:
    """`folder` takes the list of skipped clips, and any cache that the run needs."""
    spec, progress = initial.spec, initial.progress
    config = config.for_model(spec.model, spec.features)
    preflight.check_network(config)
    if config.transfer.freeze_source_layers == AUTO:
        freezing = dataclasses.replace(config.transfer, freeze_source_layers=len(spec.family.pretrained_layers))
        config = dataclasses.replace(config, transfer=freezing)
    corpus = usable_clips(config.data, listings, spec, initial.alphabet_is_fixed, folder)
    train_seconds, options = float(corpus.with_role("train")[0].seconds.sum()), config.training
    if config.counts_hours:
        epochs = min(max(round(options.train_hours * 3600 / train_seconds), _MIN_EPOCHS), _MAX_EPOCHS)
        log.info(
            "--train_hours %g makes a run of %d epochs here. --epochs would override that.", options.train_hours, epochs
        )
        config = dataclasses.replace(config, training=dataclasses.replace(options, epochs=epochs))

    weights = initial.resumed.model.weights if initial.resumed else None
    # The recipe chooses its precision after the devices have started.
    precision = dataclasses.replace(runtime, options=config.devices).precision_for(spec.family)
    untouched = _untouched_layers(spec, config.transfer)
    with runtime.strategy.scope():
        network = build_model(spec, weights, config.dropout, options.random_seed, precision, constant=untouched)
    parameters = count_parameters(network)
    log.info(
        "Network: %s, %d outputs, %s weights.", spec.family.describe(), spec.alphabet.num_classes, f"{parameters:,}"
    )
    frozen = _transfer(network, config.transfer, initial)

    if spec.base:
        if not (initial.resumed or initial.transfer):  # a worker, which the chief sends only the other weights
            others = set(layer_names(network)) - set(spec.base.layers)
            load_weights(network, BaseWeights(spec.base, config.save_dir), leave=others)
        spec = dataclasses.replace(spec, base=dataclasses.replace(spec.base, layers=untouched))

    pipeline: Pipeline
    if parts := spec.family.split(network, frozen):
        frozen_part, trained_part = parts
        cache = cache_for(frozen_part, spec, config.data.feature_cache, config.devices.precision)
        pipeline = EncodedPipeline(spec, config.data, config.augmentation, cache)
    else:
        trained_part, pipeline = network, Pipeline(spec, config.data, config.augmentation, folder)
    step = TrainStep(trained_part, spec, runtime.strategy, config.optimizer, options.random_seed, frozen)
    if initial.resumed and (fresh := step.load_state(initial.resumed.optimizer)):
        log.warning(
            "%s were frozen or had another --optimizer until now, so their optimiser state starts afresh.",
            ", ".join(fresh),
        )
    batches = requested_batches(options, runtime.replicas, spec.extractor.step_ms, progress.auto_batch_size)
    _suggest_recipe(initial, train_seconds, config.general.config, "optimizer" in config.given)
    return Setup(config, spec, corpus, pipeline, network, parameters, step, batches, progress)


def _untouched_layers(spec: ModelSpec, options: TransferOptions) -> list[str]:
    """Those that stay as they were published."""
    frozen = () if options.freeze_epochs else spec.family.pretrained_layers[: options.freeze_source_layers]
    return [name for name in spec.base.layers if name in frozen] if spec.base else []


def _frozen_layers(network: keras.Model, options: TransferOptions, progress: Progress) -> list[str]:
    if options.freeze_epochs and progress.epoch >= progress.frozen_since + options.freeze_epochs:
        return []
    return layer_names(network)[: options.freeze_source_layers]


def _transfer(network: keras.Model, options: TransferOptions, initial: InitialState) -> list[str]:
    """Copy in the source model's layers, if there is one. Returns the names of the layers to freeze."""
    progress, layers = initial.progress, layer_names(network)
    fresh_layers = initial.transfer.drop if initial.transfer else 0
    for name, number in (("drop_source_layers", fresh_layers), ("freeze_source_layers", options.freeze_source_layers)):
        if number >= len(layers):
            raise UserError(
                f"--{name} must be at most {len(layers) - 1}: this network has {len(layers)} layers "
                f"({', '.join(layers)})."
            )
    freezing = [options.freeze_source_layers, options.freeze_epochs]
    if freezing != progress.freezing:
        progress.freezing, progress.frozen_since = freezing, progress.epoch
    frozen = _frozen_layers(network, options, progress)
    if len(frozen) + fresh_layers > len(layers):
        raise UserError(
            f"--freeze_source_layers {len(frozen)} would freeze a layer that starts afresh. "
            f"Freeze at most {len(layers) - fresh_layers}."
        )
    if initial.transfer:
        fresh = named_weights(network)
        load_weights(network, initial.transfer.weights(fresh, initial.spec.alphabet))
        log.info("%s", initial.transfer.table(fresh, initial.spec.alphabet, frozen, options.freeze_epochs))
    elif frozen:
        log.info("Frozen: %s.", ", ".join(frozen) if len(frozen) < 6 else f"{frozen[0]} to {frozen[-1]}")
    return frozen


def _suggest_recipe(initial: InitialState, train_seconds: float, recipe: str, optimizer_given: bool) -> None:
    family = initial.spec.family
    if initial.transfer and family.is_pretrained and not (recipe or optimizer_given):
        log.warning(
            "These are DeepSpeech's settings. `--config pretrained` has settings that suit a pretrained encoder."
        )
    elif initial.transfer and family.is_original and recipe == "finetune":
        log.warning(
            "The finetune recipe suits small-corpus models. In its place, try --drop_source_layers 1 "
            "--learning_rate 0.0001."
        )
    elif initial.transfer and not (family.is_original or recipe or optimizer_given):
        log.warning(
            "The way that the source was trained is not inherited. `--config finetune` has settings to suit it."
        )
    elif not (initial.transfer or initial.resumed) and train_seconds < family.hours_needed * 3600:
        log.info(
            "%s needs hundreds of hours from scratch, and this is %s. `--config small-corpus` learns far "
            "more from so little, unless the model must stream or run in the old DeepSpeech clients.",
            family.title,
            duration(train_seconds),
        )
