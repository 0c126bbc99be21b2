"""All that comes before step 1: the checked corpus, and a model with its starting weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deepspeech_tf import preflight
from deepspeech_tf.backend import keras
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import describe_network
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.console import duration, log
from deepspeech_tf.data.manifests.check import check_corpus, describe_set
from deepspeech_tf.data.manifests.corpus import ClipSet, Corpus
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.data.pipeline import Pipeline
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.build import build_model, count_parameters, layer_names, load_weights, named_weights
from deepspeech_tf.training.feed import Layout
from deepspeech_tf.training.fit import Settle, fit_layout, typed_layout
from deepspeech_tf.training.origin import Origin
from deepspeech_tf.training.progress import Progress
from deepspeech_tf.training.step import TrainStep

_SMALL_CORPUS_S = 100 * 3600
_FEWEST_EPOCHS, _MOST_EPOCHS = 20, 150  # for --train_hours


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
    layout: Layout
    settle: Settle | None = None  # where other processes must keep to the same layout

    @property
    def clips(self) -> ClipSet:
        return self.corpus.with_role("train")[0]

    @property
    def precision(self) -> str:
        return self.model.compute_dtype

    def rehearse(self) -> None:
        """Settle the layout on what fits in memory."""
        parts = self.step, self.pipeline, self.clips, self.runtime, self.config
        self.layout = fit_layout(self.layout, *parts, self.settle)
        if self.config.training.train_batch_size == AUTO:
            self.progress.auto_batch_size = self.layout.batch_size

    @property
    def thaw_due(self) -> bool:
        return self.step.frozen != _frozen_layers(self.model, self.config, self.progress)

    def thaw(self) -> None:
        """Swap in a step that trains every layer, once --freeze_epochs are over."""
        state = self.step.state
        self.step = type(self.step)(self.model, self.spec, self.runtime.strategy, self.config)
        log.info("From here on, %s train too.", ", ".join(self.step.load(state)))
        self.layout = dataclasses.replace(self.layout, splits=1)
        self.rehearse()  # their backward pass takes memory


def _frozen_layers(model: keras.Model, config: Config, progress: Progress) -> tuple[str, ...]:
    options = config.transfer
    if options.freeze_epochs and progress.epoch >= progress.frozen_since + options.freeze_epochs:
        return ()
    return tuple(layer_names(model)[: options.freeze_source_layers])


def usable_clips(
    config: Config, listings: Sequence[Listing], spec: ModelSpec, alphabet_is_fixed: bool = True, folder: Path = Path()
) -> Corpus:
    """`folder` is where skipped clips are listed."""
    corpus = check_corpus(
        *(listings, spec.alphabet, spec.features, config.data),
        alphabet_is_fixed=alphabet_is_fixed,
        folder=folder,
        stride=spec.model.output_stride,
    )
    for clips in corpus.sets:
        log.info("%s", describe_set(clips))
    return corpus


def prepare(
    config: Config,
    listings: Sequence[Listing],
    runtime: Runtime,
    origin: Origin,
    folder: Path,
    step_kind: type[TrainStep] = TrainStep,
) -> Setup:
    """`folder` takes the list of skipped clips, and any cache that the run needs. Call `rehearse` next."""
    spec, progress = origin.spec, origin.progress
    config = config.for_model(spec.model, spec.features)
    preflight.check_network(config)
    pipeline = Pipeline(spec, config.data, config.augmentation, folder)
    corpus = usable_clips(config, listings, spec, origin.alphabet_is_fixed, folder)
    config = _with_epochs(config, corpus.with_role("train")[0])
    weights = origin.resumed.model.weights if origin.resumed else None
    precision = runtime.precision_for(spec.model)
    with runtime.strategy.scope():
        model = build_model(spec, weights, config.dropout, config.training.random_seed, precision)
    log.info(
        "Network: %s, %d outputs, %s weights.",
        *(describe_network(spec.model), spec.alphabet.num_classes, f"{count_parameters(model):,}"),
    )
    frozen = _transfer(model, config, origin)
    step = step_kind(model, spec, runtime.strategy, config, frozen)
    if origin.resumed and (fresh := step.load(origin.resumed.optimizer)):
        log.warning(
            "%s were frozen or had another --optimizer until now, so their optimiser state starts afresh.",
            ", ".join(fresh),
        )
    layout = typed_layout(config, runtime.replicas, spec.features.feature_win_step, progress.auto_batch_size)
    setup = Setup(config, runtime, spec, corpus, pipeline, model, step, progress, layout)
    _suggest_recipe(setup, origin)
    return setup


def _with_epochs(config: Config, clips: ClipSet) -> Config:
    if not config.counts_hours:
        return config
    hours = config.training.train_hours
    epochs = min(max(round(hours * 3600 / clips.seconds.sum()), _FEWEST_EPOCHS), _MOST_EPOCHS)
    log.info("--train_hours %g makes a run of %d epochs here. --epochs would override that.", hours, epochs)
    return dataclasses.replace(config, training=dataclasses.replace(config.training, epochs=epochs))


def _transfer(model: keras.Model, config: Config, origin: Origin) -> tuple[str, ...]:
    """Copy in the source's layers, if there is one. Returns the names of the frozen layers."""
    options, progress, layers = config.transfer, origin.progress, len(layer_names(model))
    for name in ("drop_source_layers", "freeze_source_layers"):
        if getattr(options, name) >= layers:
            names = ", ".join(layer_names(model))
            raise UserError(f"--{name} must be at most {layers - 1}: this network has {layers} layers ({names}).")
    freezing = [options.freeze_source_layers, options.freeze_epochs]
    if freezing != progress.freezing:
        progress.freezing, progress.frozen_since = freezing, progress.epoch
    frozen = _frozen_layers(model, config, progress)
    if len(frozen) + progress.dropped_layers > layers:
        raise UserError(
            f"--freeze_source_layers {len(frozen)} would freeze a layer that --drop_source_layers "
            f"{progress.dropped_layers} starts afresh. Freeze at most {layers - progress.dropped_layers}."
        )
    if origin.transfer:
        fresh = {name: np.asarray(variable) for name, variable in named_weights(model).items()}
        load_weights(model, origin.transfer.weights(fresh, origin.spec.alphabet))
        log.info("%s", origin.transfer.table(fresh, origin.spec.alphabet, frozen, options.freeze_epochs))
    elif frozen:
        log.info("Frozen: %s.", ", ".join(frozen))
    return frozen


def _suggest_recipe(setup: Setup, origin: Origin) -> None:
    seconds = float(setup.clips.seconds.sum())
    from_scratch = not (origin.resumed or origin.transfer)
    deepspeech1, recipe = setup.spec.model.model == "deepspeech1", setup.config.general.config
    if origin.transfer and not (deepspeech1 or recipe or "optimizer" in setup.config.given):
        log.warning(
            "The way that the source was trained is not inherited. `--config finetune` has settings to suit it."
        )
    if origin.transfer and deepspeech1 and recipe == "finetune":
        log.warning(
            "The finetune recipe suits small-corpus models. In its place, try --drop_source_layers 1 "
            "--learning_rate 0.0001."
        )
    if from_scratch and deepspeech1 and seconds < _SMALL_CORPUS_S:
        log.info(
            "DeepSpeech's network needs hundreds of hours from scratch, and this is %s. `--config small-corpus` learns "
            "far more from so little, unless the model must stream or run in the old DeepSpeech clients.",
            duration(seconds),
        )
