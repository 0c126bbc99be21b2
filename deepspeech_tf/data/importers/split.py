"""Train, dev and test sets that share no speaker and no sentence.

Each speaker and each sentence goes to one set, and a clip is kept if both of its own went to the same.
Where many people read the same sentences some clips must go, so dev and test take the speakers that
cost training least: those with few clips, whose sentences few others read.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from deepspeech_tf.console import count
from deepspeech_tf.data.manifests.split import HELD_OUT_SHARE, MOST_HELD_OUT, SETS
from deepspeech_tf.errors import UserError

# A held-out set's speakers may have this many times the clips that it aims for, since some are lost.
_SPEAKER_ALLOWANCE = 1.5


class SplitError(UserError):
    """No three clips differ in both speaker and sentence."""


def _shuffled(name: str) -> tuple[int, str]:
    """A sort key that is the same on every machine, whatever the order of the rows."""
    return zlib.crc32(name.encode()), name


def _anchors(speakers: Sequence[str], read_by: Mapping[str, Sequence[str]]) -> list[tuple[str, str]]:
    """The first three speakers who can each have a sentence to themselves, with those sentences.

    This is bipartite matching, so it finds three whenever three exist.
    """
    owners: dict[str, str] = {}

    def assign(speaker: str, tried: set[str]) -> bool:
        for sentence in read_by[speaker][: len(SETS)]:
            if sentence not in tried:
                tried.add(sentence)
                if sentence not in owners or assign(owners[sentence], tried):
                    owners[sentence] = speaker
                    return True
        return False

    matched: list[str] = []
    for speaker in speakers:
        if len(matched) < len(SETS) and assign(speaker, set()):
            matched.append(speaker)
    sentences = {speaker: sentence for sentence, speaker in owners.items()}
    return [(speaker, sentences[speaker]) for speaker in matched]


def split(clips: Sequence[tuple[str, str]], holdout_clips: int = 0) -> list[str | None]:
    """Each (speaker, sentence) clip's set, or None where it would join two sets. No set is empty."""
    target = holdout_clips or min(MOST_HELD_OUT, max(1, round(len(clips) * HELD_OUT_SHARE)))
    allowance = target * _SPEAKER_ALLOWANCE
    readings = Counter(sentence for _, sentence in clips)
    said: dict[str, Counter[str]] = defaultdict(Counter)
    for speaker, sentence in clips:
        said[speaker][sentence] += 1
    sizes = {speaker: sentences.total() for speaker, sentences in said.items()}
    read_by = {
        speaker: sorted(sentences, key=lambda sentence: (readings[sentence], _shuffled(sentence)))
        for speaker, sentences in said.items()
    }

    def cost(speaker: str) -> tuple[float, float, int, tuple[int, str]]:
        size = sizes[speaker]
        readers = sum(readings[sentence] for sentence in said[speaker]) / size
        return max(size, allowance), readers, size, _shuffled(speaker)

    cheapest_first = sorted(said, key=cost)
    largest = sorted(said, key=lambda speaker: (sizes[speaker], _shuffled(speaker)))[-1:]
    anchors = _anchors(list(dict.fromkeys(largest + cheapest_first)), read_by)
    if len(anchors) < len(SETS):
        raise SplitError(
            f"{count(len(clips), 'usable clip')}, of {count(len(said), 'speaker')} and "
            f"{count(len(readings), 'sentence')}, cannot be split into train, dev and test: that takes "
            "three speakers who each read a different sentence."
        )
    speaker_sets = {speaker: name for (speaker, _), name in zip(anchors, SETS, strict=True)}
    sentence_sets = {sentence: name for (_, sentence), name in zip(anchors, SETS, strict=True)}

    for name, (anchor, _) in zip(SETS[1:], anchors[1:], strict=True):
        kept = taken = lost = 0  # clips in the set; clips of its speakers; others' clips of its sentences
        for speaker in dict.fromkeys([anchor, *cheapest_first]):
            if speaker != anchor and (speaker in speaker_sets or taken + sizes[speaker] > allowance):
                continue
            gained = 0
            for sentence in read_by[speaker]:
                others = readings[sentence] - said[speaker][sentence]
                if sentence not in sentence_sets and lost + others <= target:
                    sentence_sets[sentence] = name
                    lost += others
                if sentence_sets.get(sentence) == name:
                    gained += said[speaker][sentence]
            if gained:
                speaker_sets[speaker] = name
                kept += gained
                taken += sizes[speaker]
            if kept >= target:
                break

    pairs = ((speaker_sets.get(who, "train"), sentence_sets.get(what, "train")) for who, what in clips)
    return [of_speaker if of_speaker == of_sentence else None for of_speaker, of_sentence in pairs]
