"""A place for the caches of a user who has no home to write in, as in a service or a container."""

import contextlib
import os
import stat
import sys
import tempfile
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.console import log


def move_if_unwritable() -> None:
    """To the temporary folder. Numba and Hugging Face's client heed XDG_CACHE_HOME too."""
    usual = files.user_folder("XDG_CACHE_HOME", ".cache").absolute()
    nearest = next(each for each in (usual, *usual.parents) if os.path.exists(each))
    if os.environ.get("XDG_CACHE_HOME") or os.access(nearest, os.W_OK) or sys.platform == "win32":
        return
    with contextlib.suppress(OSError):  # then each cache says that it cannot be used
        spare = Path(tempfile.gettempdir()) / f"deepspeech-tf-{os.getuid()}"
        spare.mkdir(0o700, exist_ok=True)
        status = spare.lstat()
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
            return  # it will hold compiled code, so it must be this user's alone
        if os.path.isdir(usual / "huggingface"):
            os.environ.setdefault("HF_HOME", str(usual / "huggingface"))
        os.environ["XDG_CACHE_HOME"] = str(spare)
        log.info("%s cannot be written to, so caches are kept in %s. XDG_CACHE_HOME names another place.", usual, spare)
