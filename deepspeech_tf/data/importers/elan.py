"""ELAN's annotation files.

They are parsed here, because pympi's reader expands XML entities, and fails on valid files: one whose licence has no
URL, or that does not name its schema.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from deepspeech_tf.data.importers.folder import Recordings, read_text
from deepspeech_tf.data.importers.screening import Utterance
from deepspeech_tf.data.importers.tiers import Document, Tier, annotated
from deepspeech_tf.errors import UserError

_MOST_LEVELS = 30  # of tiers that depend on one another
_MOST_BYTES = 100_000_000


class _Place(NamedTuple):
    start_ms: int
    end_ms: int
    order: tuple[int, ...]  # among the annotations that share these times


def _parsed(path: Path, content: str) -> Element:
    try:
        root = ElementTree.fromstring(content.lstrip(), forbid_dtd=True)
    except DefusedXmlException:
        raise UserError(f"{path} has a DOCTYPE, whose entities could expand without bound. ELAN writes none.") from None
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Look for ELAN's backup, {path.name}.001.") from None
    if root.tag != "ANNOTATION_DOCUMENT":
        raise UserError(f"{path} is XML, but not an ELAN file.")
    if root.find("HEADER[@TIME_UNITS]") is not None and root.find("HEADER[@TIME_UNITS='milliseconds']") is None:
        raise UserError(f"{path} does not count its time in milliseconds. Save it again with ELAN.")
    return root


def _recording(root: Element, path: Path, recordings: Recordings) -> tuple[str, int, str]:
    """The file, the milliseconds into it at which the annotations start, and the name that was looked for."""
    links = sorted(root.findall("HEADER/MEDIA_DESCRIPTOR"), key=lambda link: "audio" not in link.get("MIME_TYPE", ""))
    wanted = PurePosixPath(links[0].get("MEDIA_URL", "").replace("\\", "/")).name if links else path.stem
    # A copied project may still have its original at the absolute path, so that is not tried first.
    for find, attribute in (
        (recordings.at, "RELATIVE_MEDIA_URL"),
        (recordings.beside, "MEDIA_URL"),
        (recordings.at, "MEDIA_URL"),
        (recordings.search, "MEDIA_URL"),
    ):
        for link in links:
            if found := find(link.get(attribute, ""), path):
                return found, int(link.get("TIME_ORIGIN") or 0), wanted
    origins = {int(link.get("TIME_ORIGIN") or 0) for link in links} or {0}
    # The two may have been renamed together. That helps only if it does not matter which link the file was.
    return recordings.named(path.stem, path) if len(origins) == 1 else "", origins.pop(), wanted


def _aligned(tier: Element, times: Mapping[str, int]) -> Iterator[tuple[str, _Place]]:
    """Annotations whose common boundary has no time share the times of the whole run."""
    annotations = tier.findall("ANNOTATION/ALIGNABLE_ANNOTATION")
    following = {each.attrib["TIME_SLOT_REF1"]: each for each in annotations}
    for first in annotations:
        if (start := first.attrib["TIME_SLOT_REF1"]) in times:
            run = [first]
            while (end := run[-1].attrib["TIME_SLOT_REF2"]) not in times and end in following:
                run.append(following.pop(end))
            for index, each in enumerate(run if end in times else []):
                yield each.attrib["ANNOTATION_ID"], _Place(times[start], times[end], (index,))


def _referring(tier: Element, places: Mapping[str, _Place]) -> Iterator[tuple[str, _Place]]:
    """Each has the times of its parent. The parts of one parent are ordered by their links, or else as in the file."""
    annotations = tier.findall("ANNOTATION/REF_ANNOTATION")
    following = {each.get("PREVIOUS_ANNOTATION"): each for each in annotations}
    ordered = []
    for first in annotations:
        if not first.get("PREVIOUS_ANNOTATION"):
            ordered.append(first)
            while (previous := ordered[-1].attrib["ANNOTATION_ID"]) in following:
                ordered.append(following.pop(previous))
    for index, each in enumerate(dict.fromkeys([*ordered, *annotations])):
        if parent := places.get(each.attrib["ANNOTATION_REF"]):
            yield each.attrib["ANNOTATION_ID"], parent._replace(order=(*parent.order, index))


def _parents(name: str, elements: Mapping[str, Element]) -> list[str]:
    parents: list[str] = []
    while (name := elements[name].get("PARENT_REF", "")) and name in elements:
        parents.append(name)
        if len(parents) > _MOST_LEVELS:
            raise ValueError(f'the tier "{name}" depends on itself')
    return parents


def _document(path: Path, content: str, root: Element, recordings: Recordings) -> Document:
    recording, origin_ms, wanted = _recording(root, path, recordings)
    slots = root.findall("TIME_ORDER/TIME_SLOT[@TIME_VALUE]")
    times = {slot.attrib["TIME_SLOT_ID"]: int(slot.attrib["TIME_VALUE"]) + origin_ms for slot in slots}
    elements = {tier.attrib["TIER_ID"]: tier for tier in root.findall("TIER")}
    parents = {name: _parents(name, elements) for name in elements}
    places: dict[str, _Place] = {}
    for name in sorted(elements, key=lambda name: len(parents[name])):
        places.update([*_aligned(elements[name], times), *_referring(elements[name], places)])
    tiers = []
    for name, element in elements.items():
        parts = defaultdict(list)
        for each in element.findall("ANNOTATION/*"):
            place = places.get(each.attrib["ANNOTATION_ID"], _Place(0, 0, ()))  # is left out for having no length
            parts[place[:2]].append((place.order, each.findtext("ANNOTATION_VALUE", "")))
        utterances = []
        for (start_ms, end_ms), words in parts.items():
            transcript = " ".join(word for _, word in sorted(words))
            where = f"{path}, {name} at {(start_ms - origin_ms) / 1000:.2f} s"
            utterances.append(Utterance(recording, transcript, "", "", where, start=start_ms / 1000, end=end_ms / 1000))
        participants = (elements[each].get("PARTICIPANT", "").strip() for each in (name, *parents[name]))
        participant, kind = next(filter(None, participants), ""), element.get("LINGUISTIC_TYPE_REF", "")
        tiers.append(Tier(name, utterances, participant=participant, kind=kind, parents=parents[name]))
    return annotated(path, tiers, recording, content, wanted)


def read_elan(path: Path, recordings: Recordings) -> Document:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over {_MOST_BYTES // 10**6} MB, which no recording's annotations are.")
    content = read_text(path)
    try:
        return _document(path, content, _parsed(path, content), recordings)
    except (KeyError, ValueError, OverflowError) as error:
        cause = f"the attribute {error} is missing" if isinstance(error, KeyError) else str(error)[:100]
        raise UserError(f"{path} is damaged: {cause}. Save it again with ELAN.") from None
