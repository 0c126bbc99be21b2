"""What a file offers as a transcript, and which of it is the speech.

A tier is one line of text along a recording: a tier of ELAN or Praat, a subtitle file, or a table's column.
"""

import dataclasses
import enum
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from deepspeech_tf import console
from deepspeech_tf.data import drafts, text
from deepspeech_tf.data.importers.folder import folded
from deepspeech_tf.data.importers.screening import LeftOut, Utterance
from deepspeech_tf.errors import UserError

_NOT_SPEECH = re.compile(
    r"transl|tradu|übersetz|перевод|terjemah|gloss|note|comment|gest|morph|phon(e|eme)s?\b"
    r"|\b(ft\w?|g[en]|tl|nt|ref|pos|mb|free|trad)\b"
)
_LANGUAGE_OF_TRANSLATIONS = re.compile(r"\b(en|eng|english|fr|fra|french|es|spa|spanish|pt|portuguese|ru|russian)\b")
_MOST_LISTED = 60


class Role(enum.Enum):
    OURS = enum.auto()  # the utterances that `transcribe` or `align` wrote: always taken
    PLAIN = enum.auto()  # has no name of the user's choosing: taken if it is alone, whatever --tier says
    NAMED = enum.auto()  # taken if it is alone, and there is no --tier
    SUSPECT = enum.auto()  # may well be a translation: taken only by --tier
    OTHER = enum.auto()  # a column such as "gender": no rival to any other tier


@dataclass
class Tier:
    name: str
    utterances: list[Utterance]
    role: Role = Role.NAMED
    participant: str = ""
    kind: str = ""  # ELAN's linguistic type, which the same tier of each speaker shares
    parents: Sequence[str] = ()  # the tiers that it depends on

    @property
    def sample(self) -> str:
        return next(filter(None, (text.clean(each.transcript) for each in self.utterances)), "")


@dataclass
class Document:
    """One file that was read."""

    path: Path
    tiers: list[Tier]
    recording: str | None = None  # None for a list of many, and "" if it was not found
    marks: set[str] = field(default_factory=set)  # of a draft
    left_out: list[LeftOut] = field(default_factory=list)
    wanted: str = ""  # the recording's name, for the message if it was not found
    name_suffix: str = ""  # what its name adds to the recording's, such as "en" for talk.en.srt
    write_audio: Callable[[], None] | None = None  # for audio that lies inside the file


def _words_of(name: str) -> str:
    return folded(name).replace("_", " ")


def distrust(document: Document) -> None:
    for tier in document.tiers:
        if tier.role in (Role.PLAIN, Role.NAMED):
            tier.role = Role.SUSPECT


def _distrust_lone_tiers(documents: Sequence[Document]) -> None:
    """The only tier of a recording need not be its speech: the translation may have been written first."""
    filled = {tier.name for document in documents for tier in document.tiers if tier.sample}
    suffixes = {document.name_suffix for document in documents} - {""}
    for document in documents:
        named = [tier for tier in document.tiers if tier.role is Role.NAMED]
        if any(_NOT_SPEECH.search(_words_of(tier.name)) if tier.sample else tier.name in filled for tier in named) or (
            document.name_suffix and len(suffixes) > 1
        ):
            distrust(document)


def annotated(path: Path, tiers: Sequence[Tier], recording: str, content: str, wanted: str) -> Document:
    """The document of an ELAN or Praat file, which may have begun as one of ours."""
    marks, names = drafts.marks_in(content), {tier.name for tier in tiers}
    is_ours = bool(marks) or {drafts.UTTERANCES, drafts.DOUBTFUL} <= names
    kept = [each for each in tiers if not is_ours or each.name not in (drafts.WORDS, drafts.DOUBTFUL, drafts.UNCHECKED)]
    for tier in kept:
        if is_ours:
            tier.role = Role.OURS if tier.name == drafts.UTTERANCES else Role.SUSPECT
        elif tier.parents or _LANGUAGE_OF_TRANSLATIONS.search(_words_of(tier.name)):
            tier.role = Role.SUSPECT
        tier.participant = tier.participant or tier.name.partition("@")[2]  # as in tx@Ana
    return Document(path, kept, recording, marks, wanted=wanted)


def listing(tiers: Iterable[Tier]) -> str:
    """A row for each name, with a sample."""
    by_name = defaultdict(list)
    for tier in tiers:
        by_name[tier.name].append(tier)
    rows = []
    for name, same in list(by_name.items())[:_MOST_LISTED]:
        filled = [each.transcript for tier in same for each in tier.utterances if each.transcript.strip()]
        sample = text.clean(" | ".join(filled[:3])[:1000])
        shown = sample[:70] + ("..." if len(sample) > 70 else "")
        rows.append([name, console.count(len(same), "file"), console.count(len(filled), "segment"), shown])
    if len(by_name) > len(rows):
        rows.append([f"and {len(by_name) - len(rows):,} more"])
    return console.table(rows, right=[1, 2], indent=2)


def _matches(name: str, pattern: str) -> bool:
    name, parts = folded(name), [folded(part.strip()) for part in (pattern, *pattern.split(","))]
    return any(name == part or fnmatch.fnmatchcase(name, part) for part in parts)


def _question(problem: str, tiers: Sequence[Tier]) -> UserError:
    return UserError(
        f"{problem}\n{listing(tiers)}\nName the tiers that hold what is said, and no translation: --tier NAME, "
        "once for each, or a pattern such as --tier 'tx@*'."
    )


def _chosen_for_recording(tiers: Sequence[Tier], patterns: Sequence[str]) -> list[Tier] | None:
    """None if the user has to say."""
    ours = [tier for tier in tiers if tier.role is Role.OURS]
    if matched := [tier for tier in tiers if any(_matches(tier.name, pattern) for pattern in patterns)]:
        return [*matched, *(tier for tier in ours if not any(tier is each for each in matched))]
    rivals = [tier for tier in tiers if tier.role is not Role.OTHER] or tiers
    trusted = (Role.OURS, Role.PLAIN) if patterns else (Role.OURS, Role.PLAIN, Role.NAMED)
    if len({tier.name for tier in rivals}) <= 1 and all(tier.role in trusted for tier in rivals):
        return list(rivals)
    return ours if patterns else None


def choose(documents: Sequence[Document], patterns: Sequence[str]) -> list[tuple[Document, list[Tier]]]:
    """Each document with the tiers to import, which may be none. Raises a `UserError` that lists them, if in doubt."""
    _distrust_lone_tiers(documents)
    by_recording: dict[str | Path, list[Tier]] = defaultdict(list)
    for document in documents:
        by_recording[document.recording or document.path] += [tier for tier in document.tiers if tier.sample]
    offered = [tier for tiers in by_recording.values() for tier in tiers]
    for pattern in patterns:
        names = (tier.name for document in documents for tier in document.tiers)
        if offered and not any(_matches(name, pattern) for name in names):
            raise _question(f'--tier "{pattern}" matches no tier. There are:', offered)
    chosen = set()
    for recording, tiers in by_recording.items():
        if (taken := _chosen_for_recording(tiers, patterns)) is None:
            raise _question(f"It is not clear which tier is the speech of {recording}. The files have:", offered)
        chosen |= {*map(id, taken)}
    result = [(each, [tier for tier in each.tiers if id(tier) in chosen]) for each in documents]
    for document, tiers in result:
        for tier in tiers:
            if twice := [other.name for other in tiers if other.name in tier.parents]:
                problem = f'In {document.path}, --tier matches both "{tier.name}" and its parent "{twice[0]}":'
                raise _question(problem, offered)
    return result


def speech(tiers: Sequence[Tier]) -> list[Utterance]:
    """The utterances of one file's chosen tiers. Where there are several, each tier is a speaker."""
    return [
        dataclasses.replace(each, speaker=each.speaker or tier.participant or (tier.name if len(tiers) > 1 else ""))
        for tier in tiers
        for each in tier.utterances
    ]


def other_speech(document: Document, chosen: Sequence[Tier]) -> list[Utterance]:
    """What the speakers say whose tiers were not chosen. It can still be heard."""
    kinds, speakers = {tier.kind for tier in chosen}, {tier.participant for tier in chosen}
    others = [tier for tier in document.tiers if tier.kind in kinds and tier.participant not in {"", *speakers}]
    return speech(others) if "" not in speakers else []
