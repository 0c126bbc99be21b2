"""Different code points that look like one letter, by Unicode's confusables data (UTS #39)."""

import functools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from deepspeech_tf.console import count
from deepspeech_tf.data import text

# Scripts whose letters get mixed up. Unicode also pairs, say, Hebrew's vav with l, which nobody mistypes.
_KINDRED_SCRIPTS = {"LATIN", "GREEK", "CYRILLIC"}
# Within one script Unicode's pairs are mostly two letters (ı and i, ɣ and y, σ and ο). These are one, typed two ways.
_TYPED_TWO_WAYS = ({"g", "ɡ"}, {"ǝ", "ə"}, {"ي", "ی"}, {"ى", "ی"}, {"ك", "ک"})
_CLICKS = {"ǀ": "|", "ǁ": "‖", "ǂ": "≠"}  # Unicode likens them to l and the like; these are their stand-ins


@functools.cache
def _prototypes() -> dict[str, str]:
    """Each confusable character, and the one that stands for its group."""
    from confusable_homoglyphs.confusables import confusables_data  # takes 0.1 s

    # The library lists each pair both ways, and wraps right-to-left characters in direction marks.
    prototypes = {}
    for character, others in confusables_data.items():
        group = [character, *(other["c"] for other in others)]
        prototype = max(group, key=lambda each: (len(confusables_data[each]), each))
        prototypes[character.strip("\u200e")] = prototype.strip("\u200e")
    return prototypes | _CLICKS | {"|": "|"}


@functools.cache
def skeleton(character: str) -> str:
    """Equal for characters that look alike."""
    return "".join(_prototypes().get(part, part) for part in unicodedata.normalize("NFD", character))


def script(character: str) -> str:
    """The script of a letter, such as "LATIN". Empty for the marks and signs that any script may use."""
    is_letter = unicodedata.category(character[0]) in ("Lu", "Ll", "Lo") and character not in "ǀǁǂǃꞌ"
    return unicodedata.name(character[0], "").partition(" ")[0] if is_letter else ""


def are_alike(one: str, other: str) -> bool:
    if one == other or skeleton(one) != skeleton(other):
        return False
    if all(unicodedata.category(each[0])[0] == "M" and each[0] > "\u036f" for each in (one, other)):
        return False  # a script's own signs, such as Hebrew's dots, differ in place or size
    scripts = {script(one), script(other)}
    if len(scripts) == 2:
        return scripts <= _KINDRED_SCRIPTS
    same_base = unicodedata.normalize("NFD", one)[0] == unicodedata.normalize("NFD", other)[0]
    return scripts == {""} or same_base or {one, other} in _TYPED_TWO_WAYS


def nearest(character: str, others: Iterable[str]) -> str:
    """The look-alike of `character` among `others`, or "". Greek gamma is nearer to Latin gamma than to y."""
    name = unicodedata.name(character[0], "").split()[-1:]
    alike = [other for other in others if are_alike(character, other)]
    return max(alike, key=lambda other: unicodedata.name(other[0], "").split()[-1:] == name, default="")


def merge_flag(pairs: Iterable[tuple[str, str]]) -> str:
    return "--merge_characters=" + text.quoted(",".join(f"{old}={new}" for old, new in pairs))


def warning(counts: Mapping[str, int], merged: Iterable[tuple[str, str]] = ()) -> str:
    """A line for each pair of look-alikes in a corpus with these character counts. Empty if it has none.

    The flag that it suggests repeats the `merged` pairs, since it replaces the flag that was typed.
    """
    if all(map(str.isascii, counts)) and not {"'", "`"} <= counts.keys():
        return ""
    scripts: Counter[str] = Counter()
    groups = defaultdict(list)
    for character, times in counts.items():
        scripts[script(character)] += times
        groups[skeleton(character)].append(character)
    pairs: list[tuple[str, str]] = []
    for group in groups.values():
        group.sort(key=lambda each: (-scripts[script(each)], -counts[each], each))  # the main script's letter first
        for index, character in enumerate(group):
            if (better := nearest(character, group[:index])) and better not in dict(pairs):
                pairs.append((character, better))
    lines = [
        f"  {text.describe(old)}, {count(counts[old], 'time')}, and {text.describe(new)}, "
        f"{count(counts[new], 'time')}: {merge_flag([(old, new)])}"
        for old, new in pairs
    ]
    if len(every_pair := [*merged, *pairs]) > 1:
        lines.append(f"  All together: {merge_flag(every_pair)}")
    heading = "These look alike, but get a label each. Where the language has one letter for both, merge them:"
    return "\n".join([heading, *lines]) if pairs else ""
