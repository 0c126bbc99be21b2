"""Where a missing clip may really be. The answer is only advice: a guess could pair text with the wrong audio."""

import os
import re

from deepspeech_tf.data.manifests.sample import Sample


def advice_on_missing(sample: Sample) -> str:
    rule = "Relative paths start at the CSV's folder."
    parts = [part for part in re.split(r"[\\/]", sample.path) if part]
    # A path from another computer, or one that starts at the current folder, still ends the right way.
    tails = [os.path.join(*parts[start:]) for start in range(max(0, len(parts) - 20), len(parts))]
    places = [os.path.join(folder, tail) for tail in tails for folder in (os.path.dirname(sample.manifest), "")]
    if found := next(filter(None, map(_namesake, [sample.path, *places])), None):
        return f"{rule} There is a file {found}: if {sample.place} means that one, correct the paths."
    return rule


def _namesake(path: str) -> str | None:
    """A file with that name, but for letter case and the extension."""
    folder, name = os.path.split(path)
    try:
        present = sorted(os.listdir(folder or "."))
    except (OSError, ValueError):
        return None
    stems = {name.casefold(), os.path.splitext(name)[0].casefold()}
    alike = (os.path.join(folder, other) for other in present if os.path.splitext(other)[0].casefold() in stems)
    return next((other for other in alike if os.path.isfile(other) and not other.endswith((".txt", ".csv"))), None)
