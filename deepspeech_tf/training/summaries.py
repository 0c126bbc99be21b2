"""TensorBoard summaries, under DeepSpeech's folder names: train, dev and metrics."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from deepspeech_tf.backend import tf
from deepspeech_tf.config.load import Config, data_home
from deepspeech_tf.console import log


def summary_folder(config: Config) -> Path:
    if config.training.summary_dir:
        return Path(config.training.summary_dir)
    save_dir = config.save_dir.resolve()
    return data_home() / "summaries" / f"{save_dir.name}-{hashlib.sha256(os.fsencode(save_dir)).hexdigest()[:8]}"


class Summaries:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[str, Any] = {}
        self._failed = False

    def write(self, role: str, step: int, **scalars: float) -> None:
        if self._failed:
            return
        try:
            with tf.device("/CPU:0"):
                if role not in self._writers:
                    self._writers[role] = tf.summary.create_file_writer(str(self._folder / role), flush_millis=10_000)
                with self._writers[role].as_default():
                    for name, value in scalars.items():
                        tf.summary.scalar(name, value, step)
        except tf.errors.OpError as error:
            self._failed = True
            log.warning("No more TensorBoard summaries: %s. See --summary_dir.", error.message)

    def close(self) -> None:
        for writer in self._writers.values():
            with contextlib.suppress(tf.errors.OpError):  # a full disk must not hide the error that ends the run
                writer.close()
