"""Problems that a user can fix."""

import difflib
from collections.abc import Iterable
from errno import errorcode


class UserError(Exception):
    """Its message gives the place, the cause and the fix. Commands print it and exit with code 2."""


class ProtectedFile(UserError):
    """An output would replace an input, or a file that is not our own unchanged work."""


class Interrupted(BaseException):
    """Work was stopped by a signal, after saving."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` most likely misspells."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.6)
    return matches[0] if matches else None


def explain_os_error(error: OSError) -> str:
    """An operating system error as place, cause and fix."""
    fixes = {
        "ENOSPC": "Free some space, or use a folder on another disk.",
        "EDQUOT": "Free some space, or use a folder on another disk.",
        "EROFS": "Use a folder that can be written to.",
        "EACCES": "Change its permissions, or use another path.",
        "EISDIR": "Name a file, not a folder.",
    }
    place = f"{error.filename}: " if error.filename else ""
    fix = fixes.get(errorcode.get(error.errno or 0, ""), "Check the path.")
    return f"{place}{error.strerror or error}. {fix}"
