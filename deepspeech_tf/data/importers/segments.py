"""Segments that cannot be trained on for their times, or for what other segments say of the same audio."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from deepspeech_tf.data import drafts
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.importers.screening import Screen, Utterance

_TOLERATED_OVERLAP_S = 0.25  # boundaries are set by hand, and mostly in silence
_LONG_TEXT = 200  # characters. Only so long a text is worth a look at the length of its recording


def _length_s(whole_file: Utterance) -> float:
    return (reading.duration_s(whole_file.audio_path) or 0) - (whole_file.start or 0)


def _overlap_s(left: Utterance, right: Utterance) -> float:
    return min(left.end or 0, right.end or 0) - max(left.start or 0, right.start or 0)


def without_conflicts(utterances: Sequence[Utterance], screen: Screen) -> list[Utterance]:
    """One speaker's clip with two different texts has at least one that is wrong."""
    texts: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)

    def clip(each: Utterance) -> tuple[str, str]:
        return each.sample.name, each.speaker if each.end else ""  # two speakers' segments are an overlap

    for each in utterances:
        texts[clip(each)][drafts.mark(each.transcript)] = each.place
    kept = []
    for each in utterances:
        own = drafts.mark(each.transcript)
        if others := [place for mark, place in texts[clip(each)].items() if mark != own]:
            screen.leave_out(each, "the same audio has another transcript", f"in {others[0]}")
        else:
            kept.append(each)
    return kept


def without_overlaps(utterances: Sequence[Utterance], others: Sequence[Utterance], screen: Screen) -> list[Utterance]:
    """Where two people speak at once, neither text holds all that is heard."""
    timed = [each for each in [*utterances, *others] if each.end is not None and each.transcript.strip()]
    overlapped: dict[int, str] = {}
    latest: Utterance | None = None  # of those that began earlier in this recording, the one that ends last
    for each in sorted(timed, key=lambda each: (each.audio_path, each.start or 0)):
        if latest and latest.audio_path == each.audio_path:
            shortest_s = min(_overlap_s(each, each), _overlap_s(latest, latest))
            if _overlap_s(each, latest) > min(_TOLERATED_OVERLAP_S, shortest_s / 2):
                overlapped |= {id(each): latest.place, id(latest): each.place}
            latest = max(latest, each, key=lambda either: either.end or 0)
        else:
            latest = each
    for each in utterances:
        if id(each) in overlapped:
            screen.leave_out(each, "overlapping speech (--keep_overlaps)", f"with {overlapped[id(each)]}")
    return [each for each in utterances if id(each) not in overlapped]


def well_timed(utterances: Iterable[Utterance], screen: Screen) -> list[Utterance]:
    """Also drops the empty ones, and the second listing of any, since neither is speech that overlaps."""
    kept: dict[tuple[str, str], Utterance] = {}
    for each in utterances:
        key = each.sample.name, drafts.mark(each.transcript)
        if not each.transcript.strip():
            screen.leave_out(each, "empty: it has no text")
        elif (each.start or 0) < 0 or (each.end is not None and each.end <= (each.start or 0)):
            screen.leave_out(each, "it has no length, or lies before the start of its recording")
        elif each.end is None and len(each.transcript) > _LONG_TEXT and _length_s(each) > screen.max_duration_s:
            screen.leave_out(each, "too long (--max_duration_s), and its text has no times: align finds them")
        elif key in kept:
            screen.leave_out(each, "listed twice", f"first in {kept[key].place}")
        else:
            kept[key] = each
    return list(kept.values())
