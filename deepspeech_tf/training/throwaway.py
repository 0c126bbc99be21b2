"""Train a network that serves one measurement: with no checkpoints, no validation and no record."""

import dataclasses

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import duration, log
from deepspeech_tf.data import batching
from deepspeech_tf.data.encoded_pipeline import EncodedPipeline
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Draws, Pipeline
from deepspeech_tf.training.optimizers import rate_at
from deepspeech_tf.training.step import ReplicaBatch, TrainStep

CLIPS_A_TEST_BATCH = 8
_BATCH_S = 18.0  # unless the run has its own


def encode_missing(pipeline: EncodedPipeline, clips: ClipSet) -> None:
    """Those that training has not left in the cache. They are sought one by one, since a job renews its whole batch."""
    missing = [index for index in range(len(clips)) if any(pipeline.jobs([clips.select(np.array([index]))]))]
    if missing:
        jobs = list(pipeline.jobs([clips.select(np.array(missing))]))
        audio_s = sum(job.seconds for job in jobs)
        pipeline.encoder.require_room(round(1000 * audio_s / pipeline.spec.frame_step_ms))
        log.info("Encoding %s of speech into %s.", duration(audio_s), pipeline.encoder.folder)
        for job in console.progress(jobs, "Encoding", len(jobs), "batches"):
            pipeline.run(job)


def train(step: TrainStep, pipeline: Pipeline, clips: ClipSet, config: Config, epochs: int, title: str) -> None:
    """On one replica, with the seed, the batches and the peak rate of `config`."""
    seed, batch_s = config.training.random_seed, config.training.train_batch_seconds or _BATCH_S
    batch_frames = round(1000 * batch_s / pipeline.spec.extractor.step_ms)
    # Epoch 0 would go by length.
    plans = [batching.plan_epoch(clips.frames, 1, seed, epoch + 1, batch_frames) for epoch in range(epochs)]
    schedule = dataclasses.replace(config.optimizer, warmup_epochs=0.1 * epochs, lr_schedule="cosine")
    total = sum(map(len, plans))
    batches = (
        batch
        for epoch, plan in enumerate(plans)
        for batch in pipeline.batches(clips, plan, Draws(seed, epoch, epoch / epochs, 1 / total))
    )
    for number, batch in enumerate(console.progress(batches, title, total, "batches")):
        rate = rate_at(schedule, schedule.learning_rate, epochs * (number + 0.5) / total, epochs)
        step([[ReplicaBatch(batch)]], number, rate)
