"""Starts a command in the image: `train ...` is `deepspeech-tf train ...`, and any program runs as itself."""

import os
import shutil
import signal
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
WORKSPACE = Path("/workspace")
MOUNTS = Path("/proc/self/mountinfo")
KEPT = ".deepspeech-tf"
FOLDERS = {
    "XDG_DATA_HOME": "data",  # the default checkpoints and summaries
    "XDG_CACHE_HOME": "cache",
    "CUDA_CACHE_PATH": "cache/cuda",  # a card newer than TensorFlow compiles kernels for minutes
    "NUMBA_CACHE_DIR": "cache/numba",
}


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def why_not_kept(workspace: Path) -> str:
    """Why files cannot outlive the container in `workspace`, with the fix; empty if they can."""
    # os.path.ismount misses a folder that is mounted from the same file system.
    if str(workspace) not in (line.split(" ")[4] for line in MOUNTS.read_text(errors="replace").splitlines()):
        return f'Nothing is mounted at {workspace}: add -v "$PWD:{workspace}" to docker run.'
    for folder in (workspace, workspace / KEPT):
        if folder.exists() and not os.access(folder, os.W_OK | os.X_OK):
            return (
                f"User {os.getuid()} cannot write in {folder}, which belongs to user {folder.stat().st_uid}: add "
                '--user "$(id -u):$(id -g)" to docker run, mount it without :ro, or change its owner.'
            )
    return ""


def keep_files(workspace: Path) -> None:
    """Put the default folders where they outlive the container, or say that they will not."""
    if why := why_not_kept(workspace):
        if not os.environ.get("XDG_DATA_HOME"):
            say(
                f"Warning: {why}\n"
                "  As it is, checkpoints are lost with the container, unless --checkpoint_dir is in a mounted folder."
            )
        return
    if (models := Path.home() / ".cache" / "huggingface").is_dir():  # mounted there, as for any other image
        os.environ.setdefault("HF_HOME", str(models))
    for variable, folder in FOLDERS.items():
        os.environ[variable] = os.environ.get(variable) or str(workspace / KEPT / folder)


def resolve(words: list[str]) -> list[str]:
    """The program to run, with its arguments."""
    script = 1 if words[:1] in (["python"], ["python3"]) else 0
    if len(words) > script:
        path = Path(words[script])
        # A mount hides the image's /workspace/bin, and need not be a checkout.
        if path.parent == Path("bin") and not path.exists() and (SOURCE / path).is_file():
            say(f"There is no {path} here, so this runs the image's {SOURCE / path}.")
            return [sys.executable, str(SOURCE / path), *words[script + 1 :]]
    if words and ("/" in words[0] or shutil.which(words[0])):
        return words
    return ["deepspeech-tf", *words]


def main() -> int:
    keep_files(WORKSPACE)
    words = resolve(sys.argv[1:])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which a shell would inherit
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)  # in this very process, so that signals reach it
    except OSError as error:
        say(f"Error: {words[0]} cannot be started: {error.strerror}.")
        return 2


if __name__ == "__main__":
    sys.exit(main())
