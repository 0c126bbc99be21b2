"""A trial's process: `deepspeech-tf` with these arguments, for no longer than the search that started it lives."""

import os
import runpy
import threading


def _end_with_parent() -> None:
    # Nothing is ever written to standard input. It closes when the parent ends, even by SIGKILL.
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    runpy.run_module("deepspeech_tf", run_name="__main__")
