"""Logits for each clip from a model that has not learnt its transcript, since a model repeats the errors it learnt.

The clips are split into folds, and each fold is heard by a network that was just trained on the others. On a frozen
encoder that is a fresh head, which is cheap. Any other network would take too long from scratch, so it goes on from the
run's weights. It then forgets a wrong transcript, which no other clip supports, long before it forgets the language
(Maini et al., "Characterizing Datapoints via Second-Split Forgetting", 2022).
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np

from deepspeech_tf.checkpoints.stored import ModelSpec, layer_of
from deepspeech_tf.config.audit import AuditOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.console import count, log
from deepspeech_tf.data.encoded_pipeline import EncodedPipeline
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Pipeline
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.inference.with_keras import KerasEvaluator
from deepspeech_tf.models.build import build_model, load_weights, named_weights
from deepspeech_tf.training import throwaway
from deepspeech_tf.training.encoding import cache_for
from deepspeech_tf.training.step import TrainStep

_FOLDS = 2
_HOURS_A_FOLD, _MIN_EPOCHS, _MAX_EPOCHS = 3.0, 3, 30
_ENOUGH_S = 300


def _are_enough(clips: ClipSet, spec: ModelSpec) -> bool:
    """To learn the language from, or to forget an error by."""
    return clips.seconds.sum() >= _ENOUGH_S or 2 * len(clips) >= len(spec.trained_on.latest)


def fold_count(wanted: int, spec: ModelSpec, clips: ClipSet) -> int:
    """Settles --folds auto, and says what follows."""
    learnt, distinct = int(spec.trained_on.covers(clips).sum()), len(np.unique(clips.content_ids))
    folds = min((_FOLDS if learnt else 1) if wanted == AUTO else wanted, distinct)
    if learnt and folds == 1:
        log.warning("The model was trained on %s of these, so it may repeat their errors.", count(learnt, "clip"))
    elif folds == 1 and not spec.trained_on.known:
        log.warning("This model does not say what it was trained on. If on these clips, pass --folds %d.", _FOLDS)
    elif learnt and not _are_enough(clips, spec):
        log.warning(
            "The model was trained on %s, far more than are given. Name them all in --train_files: the folds learn "
            "from each other, and with few clips they miss errors.",
            count(len(spec.trained_on.latest), "clip"),
        )
    return folds


def held_out_logits(
    config: Config,
    options: AuditOptions,
    devices: Runtime,
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray],
    clips: ClipSet,
) -> Iterator[tuple[int, np.ndarray]]:
    """Each clip's index and logits [frames, classes]. `config` has the run's optimiser, dropout and batch size."""
    folds = fold_count(options.folds, spec, clips)
    frozen = [name for name in spec.family.pretrained_layers if spec.base and name in spec.base.layers]
    with devices.strategy.scope():
        network = build_model(spec, None, config.dropout, precision=devices.precision_for(spec.family), constant=frozen)
    own = {name: variable for name, variable in named_weights(network).items() if layer_of(name) not in frozen}
    is_our_head = bool(frozen) and frozen == spec.family.pretrained_layers and spec.trained_on.known
    afresh = is_our_head and _are_enough(clips, spec)
    initial = {name: variable.numpy() for name, variable in own.items()} if afresh else weights
    load_weights(network, weights)

    pipeline: Pipeline
    if folds > 1 and (parts := spec.family.split(network, frozen)):
        cache, network = cache_for(parts[0], spec, config.data.feature_cache, config.devices.precision), parts[1]
        pipeline = EncodedPipeline(spec, config.data, dataclasses.replace(config.augmentation, augment=()), cache)
        throwaway.encode_missing(pipeline, clips)
    else:
        pipeline = Pipeline(spec, config.data, config.augmentation if folds > 1 else None)
    evaluator = KerasEvaluator(network, devices.strategy, pipeline)
    if folds == 1:
        yield from ((index, logits) for index, logits, _ in evaluator.logits(clips, throwaway.CLIPS_A_TEST_BATCH))
        return

    epochs = options.fold_epochs
    if epochs == AUTO:
        hours = clips.seconds.sum() * (1 - 1 / folds) / 3600
        epochs = min(max(math.ceil(_HOURS_A_FOLD / hours), _MIN_EPOCHS), _MAX_EPOCHS)
    log.info(
        "Each of %d folds is heard by %s, after %s on the other clips. The run is not changed.",
        *(folds, "a fresh head" if afresh else "a copy of the model", count(epochs, "epoch")),
    )
    step = TrainStep(network, spec, devices.strategy, config.optimizer, config.training.random_seed, frozen)
    fresh_state = {name: variable.numpy() for name, variable in step.state.items()}
    fold_of = np.unique(clips.content_ids, return_inverse=True)[1] % folds  # copies of a clip stay together
    for fold in range(folds):
        for name, variable in own.items():
            variable.assign(initial[name])
        step.load_state(fresh_state)
        others = clips.select(np.flatnonzero(fold_of != fold))
        throwaway.train(step, pipeline, others, config, epochs, f"Fold {fold + 1}")
        heard = np.flatnonzero(fold_of == fold)
        for index, logits, _ in evaluator.logits(clips.select(heard), throwaway.CLIPS_A_TEST_BATCH):
            yield int(heard[index]), logits
