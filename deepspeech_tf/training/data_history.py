"""Holds a run to its own data, and works out what older checkpoints, which do not say, were trained on."""

import dataclasses
import math
import shlex
from collections.abc import Iterable
from pathlib import Path

from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.checkpoints.store import BEST, CheckpointStore
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.index import SampleIndex
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.data.manifests.listing import probed_set
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.errors import UserError

_CLIPS_FOR_BANDWIDTH = 50


def require_same_data(store: CheckpointStore, before: TrainingData, now: TrainingData) -> None:
    """Clips may come and go, but half of the smaller set must be in the other."""
    folder, shared = store.folder, before.shared_with(now)
    if 2 * shared < min(len(before.latest), len(now.latest)):
        raise UserError(
            f"The run in {folder} was trained on other data: --train_files holds {shared:,} of its "
            f"{count(len(before.latest), 'clip')}. Going on would replace that model. To fine-tune it on these clips, "
            f"pass --load_checkpoint_dir {shlex.quote(str(folder))} and a new --save_checkpoint_dir. "
            "To start from scratch, pass a new --checkpoint_dir."
        )
    if not store.open("last", with_weights=False).model.trained_on.known:  # so `before` is at best a guess
        _keep_copies(store)


def _keep_copies(store: CheckpointStore) -> None:
    """For a run that may be about to train on other data: its last and best models must outlive that."""
    kept = [store.keep_copy(which) for which in (("last", "best") if store.paths(BEST) else ("last",))]
    log.info(
        "The clips differ from this run's, and its checkpoint is too old to tell by how much. In case they are other "
        "data, which needs --load_checkpoint_dir and a new folder, the model so far is kept as %s.",
        " and ".join(map(str, kept)),
    )


def completed(spec: ModelSpec, folder: Path, saying: Iterable[str] | None = None) -> ModelSpec:
    """If the checkpoint does not say what it was trained on, ask the training files that its run's config names.

    To look for leaks, it is enough to decode the clips `saying` what some dev or test clip says.
    """
    if spec.trained_on.known:
        return spec
    return dataclasses.replace(spec, trained_on=_recalled(folder, spec.features.audio_sample_rate, saying))


def _recalled(folder: Path, rate: int, saying: Iterable[str] | None) -> TrainingData:
    """Empty if the files are gone, or no longer list as many clips as the run logged."""
    try:
        run = runlog.read_run(folder)
        samples = SampleIndex(sample for path in run.config["train_files"] for sample in iterate_manifest(path))
        if not math.isclose(len(samples), run.events("start")[-1]["train_clips"], rel_tol=0.05):
            return TrainingData()
    except (UserError, LookupError, TypeError):
        return TrainingData()
    if saying is not None:
        wanted = set(map(_letters, saying))
        samples = SampleIndex(
            sample
            for index, sample in enumerate(samples)
            if index < _CLIPS_FOR_BANDWIDTH or _letters(sample.transcript) in wanted
        )
    clips = probed_set("earlier training", samples, rate)
    return TrainingData().extended(clips).without_words() if len(clips) else TrainingData()


def _letters(transcript: str) -> str:
    """The same whether or not the transcript was normalised."""
    return "".join(filter(str.isalnum, transcript.casefold()))
