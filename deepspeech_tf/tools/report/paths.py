"""The page is meant for mailing, so it names files without their folders, which often hold a user's name."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

# The folders of an absolute path within a sentence, on any system. A folder's name may hold spaces.
_FOLDERS = re.compile(r"""(?<![^\s=("'])(?:[A-Za-z]:|~|\.\.)?[/\\]+(?:(?:(?![.:;] |\s/)[^/\\\n])+[/\\]+)+""")
_TRANSCRIPTS = ("src", "res")


def _parts(path: str) -> tuple[str, ...]:
    """Without the root, and with "~" for a home folder and all above it."""
    parsed = PureWindowsPath(path)  # it takes either kind of slash, and a record may come from another system
    parts = parsed.parts[bool(parsed.anchor) :]
    for index in reversed(range(len(parts))):
        if parts[index] == Path.home().name or (index and parts[index - 1] in ("home", "Users")):
            return ("~", *parts[index + 1 :])
    return parts


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """The last parts of each path: as few as tell different paths apart."""
    parts = {path: _parts(path) for path in paths}
    size = 1
    while len({each[-size:] for each in parts.values()}) < len(set(parts.values())):
        size += 1
    return {path: "/".join(each[-size:]) for path, each in parts.items()}


def without_folders(value: Any, names: Mapping[str, str]) -> Any:
    """A copy of a part of a run's record, in which the paths in `names` are replaced, and any other is cut short."""
    if isinstance(value, dict):
        return {key: item if key in _TRANSCRIPTS else without_folders(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [without_folders(item, names) for item in value]
    if not isinstance(value, str):
        return value
    for path in sorted(names, key=len, reverse=True):
        if len(path) > len(names[path]) > 0:
            value = value.replace(path, names[path])
    return _FOLDERS.sub("", value)
