"""`bundle`: make a run self-contained."""

from dataclasses import dataclass
from pathlib import Path

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.option import option
from deepspeech_tf.console import log, size
from deepspeech_tf.errors import UserError


@dataclass(frozen=True)
class BundleOptions:
    """Bundle"""

    checkpoint_dir: str = option("", "The folder that `train` saved in.", path=True)


def bundle(invocation: Invocation) -> None:
    from deepspeech_tf.checkpoints.pretrained.base import write_bundle
    from deepspeech_tf.checkpoints.sources import announce_licence
    from deepspeech_tf.checkpoints.store import CheckpointStore

    typed = invocation.section(BundleOptions).checkpoint_dir
    store = CheckpointStore(Path(typed))
    if not (typed and store.paths()):
        raise UserError("Name the folder that `train` saved in with --checkpoint_dir.")
    # The best checkpoint may be from before some layers were unfrozen, and then leaves out more than the last.
    bases = [store.open(which, with_weights=False).model.base for which in ("auto", "last")]
    base = max(filter(None, bases), key=lambda each: len(each.layers), default=None)
    if base is None or not base.layers:
        log.info("%s is self-contained already: its checkpoints hold every weight.", store.folder)
        return
    announce_licence(base)
    path = write_bundle(base, store.folder)
    log.info("%s now needs no other file and no network. The encoder adds %s.", store.folder, size(path.stat().st_size))
    print(path)


COMMAND = Command(
    "bundle",
    "Make a run self-contained, for an archive: copy the pretrained encoder's weights into its folder.",
    [BundleOptions],
    bundle,
)
