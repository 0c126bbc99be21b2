"""Coqui STT's trainer, unchanged but for a pause after each epoch: python3.7 coqui.py FLAGS..."""

import time

from coqui_stt_training import train

import turns


def run() -> None:
    log_progress, starts = train.log_progress, []

    def log_and_pause(message: str) -> None:
        log_progress(message)
        if message.startswith("Training epoch"):
            starts.append(time.perf_counter())
        elif message.startswith("Finished training epoch"):
            turns.end_turn(time.perf_counter() - starts[-1], loss=float(message.split()[-1]))

    train.log_progress = log_and_pause
    train.main()


if __name__ == "__main__":
    run()
