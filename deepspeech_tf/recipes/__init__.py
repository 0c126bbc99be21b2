"""Ready-made YAML files of options, which --config takes by name."""

import os
from pathlib import Path

from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError, nearest


def names() -> list[str]:
    return sorted(path.stem for path in Path(__file__).parent.glob("*.yaml"))


def locate(config: str) -> Path:
    """The file that --config means."""
    name = config.lower().removesuffix(".yaml").replace("_", "-")
    if os.path.exists(config) and not (os.path.isdir(config) and name in names()):  # as a corpus's folder may be
        if config in names():
            log.warning("--config %s is your file of that name, not the recipe.", config)
        return Path(config)
    if name in names():
        path = Path(__file__).with_name(f"{name}.yaml")
        log.info("Using the recipe %s, from %s.", name, path)
        return path
    guess = nearest(name, names())
    raise UserError(
        f"--config {config} does not exist as a file, and is no recipe. "
        + (f"Did you mean {guess}?" if guess else f"The recipes are {', '.join(names())}.")
    )
