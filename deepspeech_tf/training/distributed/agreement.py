"""Check that all processes have the same versions, options and corpus, and name any that differs."""

import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from deepspeech_tf import __version__
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import options_of
from deepspeech_tf.console import count
from deepspeech_tf.data.manifests.corpus import Corpus
from deepspeech_tf.errors import UserError
from deepspeech_tf.training.distributed.topology import Task

# These concern one machine, or the chief alone. So do all paths: it is the clips behind them that are compared.
_OWN_SECTIONS = ("general", "devices", "testing", "decoding", "export", "inherited")
_SHARED_DEVICE_OPTIONS = ("automatic_mixed_precision", "precision")
_MOST_SHOWN = 12

Facts = Mapping[str, Any]  # keyed by the name that an error shows, such as a flag


def option_facts(config: Config) -> Facts:
    tensorflow = next((found.version for found in metadata.distributions(name="tensorflow")), None)
    facts: dict[str, Any] = {"deepspeech-tf": __version__, "TensorFlow": tensorflow}
    for name, section in Config.sections().items():
        for each in options_of(section):
            if not each.path and (name not in _OWN_SECTIONS or each.name in _SHARED_DEVICE_OPTIONS):
                facts[f"--{each.name}"] = getattr(getattr(config, name), each.name)
    return json.loads(json.dumps(facts))


def corpus_facts(corpus: Corpus) -> Facts:
    return {
        f"--{role}_files": ", ".join(
            f"{count(len(clips), 'usable clip')} (checksum {clips.fingerprint()[:8]})"
            for clips in corpus.with_role(role)
        )
        for role in ("train", "dev", "metrics")
    }


def require_same(facts: Mapping[Task, Facts], subject: str, fix: str) -> Facts:
    """Returns the common facts, or raises an error that names each difference."""
    (first, expected), *others = facts.items()
    differences = [
        f"{name} is {_shown(found.get(name))} on {task}, but {_shown(expected.get(name))} on {first.name}."
        for task, found in others
        for name in {**expected, **found}
        if found.get(name) != expected.get(name)
    ]
    if len(differences) > _MOST_SHOWN:
        differences[_MOST_SHOWN:] = [f"There are {len(differences) - _MOST_SHOWN} more differences."]
    if differences:
        raise UserError("\n  ".join([f"The processes disagree on {subject}. {fix}", *differences]))
    return expected


def _shown(value: Any) -> str:
    if isinstance(value, list):
        value = " ".join(map(str, value))
    return "not set" if value in (None, "") else str(value).lower() if isinstance(value, bool) else str(value)
