"""Values from a run's record, where any may be missing or null, and how the page writes them."""

import sys
from typing import Any

from deepspeech_tf import console

UNKNOWN = "\u2013"
# Far above any real figure, and low enough that sums and chart scales stay finite.
_LARGEST = sys.float_info.max**0.5


def number(value: Any) -> float | None:
    """A finite number, or None for anything else."""
    return float(value) if type(value) in (int, float) and abs(value) < _LARGEST else None


def objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def strings(value: Any) -> list[str]:
    """A string, or those of a list."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def mapping(value: Any) -> dict[str, Any]:
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def plain(value: Any) -> str:
    if (known := number(value)) is None:
        return UNKNOWN
    return f"{known:,.0f}" if 100 <= abs(known) < 1e12 else f"{known:.3g}"


def percent(value: Any) -> str:
    return UNKNOWN if (known := number(value)) is None else f"{known:.1%}"


def duration(value: Any) -> str:
    return UNKNOWN if (known := number(value)) is None else console.duration(known)


def memory(value: Any) -> str:
    return UNKNOWN if (known := number(value)) is None else f"{known / 2**30:.1f} GiB"


def speed(value: Any) -> str:
    return UNKNOWN if number(value) is None else f"{plain(value)}\u00d7"


def words(value: Any) -> str:
    """An option's value, a device list or the like."""
    if isinstance(value, list):
        return ", ".join(item if isinstance(item, str) else repr(item) for item in value) or UNKNOWN
    if isinstance(value, bool):
        return str(value).lower()
    return UNKNOWN if value is None or value == "" else str(value)
