"""--unlabelled_files: train, draft the untranscribed speech, train again on both, and keep the better model.

This module has what comes before TensorFlow loads. `stages` trains, `drafting` drafts, and `folder` keeps the files.
"""

from collections.abc import Callable, Sequence

from deepspeech_tf.config.data import SELF_TRAINING_FLAGS, DataOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import log
from deepspeech_tf.data.manifests import unlabelled
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.index import SampleIndex
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.data.manifests.listing import Listing, probed_set
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.scoring import Evaluation


def _is_wanted(config: Config) -> bool:
    data = config.data
    return bool(data.unlabelled_files and (data.train_files or data.auto_input_dataset) and config.training.epochs)


def check_options(config: Config) -> None:
    data = config.data
    if not _is_wanted(config):
        if idle := [f"--{name}" for name in SELF_TRAINING_FLAGS if getattr(data, name) != getattr(DataOptions, name)]:
            needed = "training on --train_files" if data.unlabelled_files else "--unlabelled_files"
            log.warning("No effect without %s: %s.", needed, ", ".join(idle))
    elif not (data.dev_files or data.auto_input_dataset):
        raise UserError(
            "--unlabelled_files needs --dev_files, since only transcribed clips that are not trained on can tell "
            "whether the drafts help. Set some aside, or pass --auto_input_dataset in place of --train_files."
        )
    elif config.cluster.wanted:
        raise UserError(
            "--unlabelled_files does not work with --strategy or --local_workers. Train there without it. Then run "
            "the same command with it and without those flags, on one machine: it goes on from the finished run."
        )
    elif data.limit_train:
        raise UserError("--limit_train would count the drafts of --unlabelled_files too. Use a shorter --train_files.")


def run(config: Config, listings: Sequence[Listing], show: Callable[[str], None]) -> list[Evaluation]:
    """As `job.run`, which is all that happens without --unlabelled_files. Call `check_options` first."""
    if not _is_wanted(config):
        from deepspeech_tf import job

        return job.run(config, listings, show)
    listed = unlabelled.list_audio(config.data.unlabelled_files)
    train, dev = _clips(listings, "train"), _clips(listings, "dev")
    if TrainingData().extended(train).covers(dev).all():
        raise UserError(
            "Every clip of --dev_files is in --train_files too, so they cannot tell whether the drafts of "
            "--unlabelled_files help. Take them out of --train_files."
        )
    speech = unlabelled.speech_of(listed, train, _clips(listings, "dev", "test"), config.data.max_skipped_share)
    from deepspeech_tf.self_training.stages import SelfTraining

    return SelfTraining(config, listings, float(train.seconds.sum()), speech).run(show)


def _clips(listings: Sequence[Listing], *roles: str) -> ClipSet:
    samples = SampleIndex(sample for each in listings if each.role in roles for sample in each.samples)
    clips = probed_set(" and ".join(roles), samples, unlabelled.RATE)
    if not len(clips):
        raise UserError(f"No clip of --{roles[0]}_files can be read. Run `check_data` on them, which says why.")
    return clips
