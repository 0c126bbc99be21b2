"""The files under the paths to import, and which of them an annotation means by its recording."""

import itertools
import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from deepspeech_tf import files
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError, explain_os_error

# In order of preference, where a recording is there in several forms.
MEDIA_SUFFIXES = (
    *(".wav", ".flac", ".aif", ".aiff", ".sph", ".opus", ".ogg", ".oga", ".m4a", ".mp3", ".aac", ".wma", ".amr"),
    *(".webm", ".mp4", ".m4v", ".mov", ".mkv", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".3gp"),
)
_MOST_EXPANSION = 10


def read_text(path: Path) -> str:
    """A whole file. A small one cannot unpack into a huge one."""
    return files.read_text(path, max(files.MAX_SMALL_FILE, _MOST_EXPANSION * path.stat().st_size))


def folded(name: str) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", name).casefold()


def is_media(path: Path) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


def _warn(error: OSError) -> None:
    log.warning("%s", explain_os_error(error))


def walk(root: Path, excluded: Collection[Path] = (), depth: int = 100) -> Iterator[Path]:
    """The plain files in and below a folder, in order. Links are followed once, and hidden names passed over."""
    seen = {os.path.realpath(path) for path in excluded}
    for folder, folders, names in os.walk(root, onerror=_warn, followlinks=True):
        if (real := os.path.realpath(folder)) in seen or len(Path(folder).relative_to(root).parts) > depth:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith((".", "~$")))
        yield from filter(os.path.isfile, paths)


def _shared(left: Sequence[str], right: Sequence[str]) -> int:
    """How many leading parts two paths have in common."""
    same = map(operator.eq, map(folded, left), map(folded, right))
    return len(list(itertools.takewhile(bool, same)))


def _spellings(stored: str) -> list[PurePosixPath]:
    path = re.sub(r"^file:(//(?=/))?(/(?=[A-Za-z]:))?", "", stored.strip()).replace("\\", "/").replace("\0", "")
    return [*map(PurePosixPath, dict.fromkeys([os.path.expanduser(path), unquote(path).replace("\0", "")]))]


class Recordings:
    """Finds media. No path is ever fetched from a host."""

    def __init__(self, paths: Sequence[Path], more_folders: Sequence[tuple[Path, int]]) -> None:
        """`paths` are being imported. Each of `more_folders`, with a depth, is walked only if a search needs it."""
        self._paths, self._more_folders = paths, more_folders
        self.found_elsewhere: dict[str, str] = {}  # the stored path -> what was taken for it

    @cached_property
    def _folders_with_media(self) -> set[Path]:
        return set() if self._more_folders else {path.parent for path in self._paths if is_media(path)}

    @cached_property
    def _by_stem(self) -> dict[str, dict[Path, list[Path]]]:
        """The files of each name, by their folder."""
        more = (path for folder, depth in self._more_folders for path in walk(folder, depth=depth))
        found: dict[str, dict[Path, list[Path]]] = defaultdict(dict)
        media = filter(is_media, dict.fromkeys([*self._paths, *more]))
        for path in sorted(media, key=lambda path: MEDIA_SUFFIXES.index(path.suffix.lower())):
            found[folded(path.stem)].setdefault(path.parent, []).append(path)
        return found

    def named(self, stem: str, source: Path, stored: PurePosixPath | None = None) -> str:
        """The recording of this name whose path is most like the `stored` one, or else lies nearest to `source`."""
        folders = self._by_stem.get(folded(stem), {})
        # Where files lie beside their recordings, one that has none must not take another folder's of the same name.
        if not folders or (not stored and source.parent not in folders and source.parent in self._folders_with_media):
            return ""

        def likeness(folder: Path) -> tuple[int, ...]:
            backwards = folder.parts[::-1]
            return (
                _shared(backwards, stored.parent.parts[::-1]) if stored else 0,
                _shared(folder.parts, source.parent.parts),
                _shared(backwards, source.parent.parts[::-1]),  # as for audio/day1 and text/day1
            )

        best = source.parent
        if stored or best not in folders:
            best, *others = sorted(folders, key=likeness, reverse=True)
            if others and likeness(others[0]) == likeness(best):
                raise UserError(
                    f"{source}: its recording could be {folders[best][0]} or {folders[others[0]][0]}. "
                    "Put the right one beside it."
                )
        same_kind = (path for path in folders[best] if stored and folded(path.suffix) == folded(stored.suffix))
        return str(next(same_kind, folders[best][0]))

    def beside(self, name: str, source: Path) -> str:
        """The recording in the folder of `source` that has the last part of this path as its name."""
        for path in _spellings(name):
            for each in self._by_stem.get(folded(path.stem), {}).get(source.parent, []):
                if folded(each.name) == folded(path.name):
                    return str(each)
        return ""

    def at(self, stored: str, source: Path) -> str:
        """The file at this very path, which may start at the folder of `source`. "" if there is none."""
        places = (os.path.abspath(source.parent / path) for path in _spellings(stored) if path.root != "//")
        return next(filter(os.path.isfile, places), "")

    def search(self, stored: str, source: Path) -> str:
        """For a path from another computer."""
        found = next(filter(None, (self.named(path.stem, source, path) for path in _spellings(stored))), "")
        if found:
            self.found_elsewhere[stored] = found
        return found

    def listed(self, stored: str, source: Path) -> str:
        """The recording of a row in a list. If there is none, the path at which it should have been."""
        # Kaldi and NeMo start from wherever they were run, which is mostly a folder above the list.
        for start in (source, *source.parents[:3], Path.cwd() / source.name):
            if found := self.at(stored, start):
                return found
        path = _spellings(stored)[0]
        expected = source.parent / path
        # A clip that is gone from its folder must not be replaced by another speaker's of the same name.
        if len(path.parts) > 1 and path.root != "//" and os.path.isdir(expected.parent):
            return self.beside(stored, expected) or str(expected)
        return self.search(stored, source) or str(expected)
