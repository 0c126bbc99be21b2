"""What transcribers write beside the speech: [noise], <laugh>, (xxx), guides to pronunciation, and who speaks."""

import re
from collections import Counter
from collections.abc import Sequence

import regex

from deepspeech_tf.data import text

# In round brackets, which also hold spoken words, only these are taken for annotations.
_SOUNDS = (
    r"noises?|laugh\w*|cough\w*|sigh\w*|breath\w*|music|applause|pause|silence|sil|disfluency|crosstalk|sic|\.{1,3}"
)
_NOT_UNDERSTOOD = r"x{2,}|\?+|unk|unclear|unintelligible|inaudible|indistinct|incomprehensible|indiscernible"
_UNINTELLIGIBLE = regex.compile(
    rf"[\[<{{(（【［] ?(?:{_NOT_UNDERSTOOD})(?: [\d:.]+)? ?[\]>}})）】］]|\(\( ?\)\)|(?-i:(?<!\S)xxx(?![\w']))",
    regex.IGNORECASE,
)
_ANNOTATION = regex.compile(
    rf"""
      (?P<restored> (?<=\p{{L}})\[\p{{LC}}{{1,2}}\] | \[\p{{LC}}{{1,2}}\](?=\p{{L}}) )  # th[e], an editor's letters
    | \[[^\[\]]{{1,200}}\] | ［[^［］]{{1,200}}］ | \{{[^{{}}]{{1,200}}\}} | \+\+\w{{1,40}}\+\+
    | (?<!<) </?[a-z][a-z0-9_\ /-]{{0,39}}>  # not <<these>>, which are quotation marks
    | [(（【]{{1,2}}\ ?(?:{_SOUNDS}|{_NOT_UNDERSTOOD})\ ?[)）】]{{1,2}}
    # How to read the Chinese characters before it, in Latin letters, kana or bopomofo; and hanja after hangul.
    # A sentence may end in a loan word, so full-width brackets need only a Chinese character nearby.
    | (?: \( (?<=\p{{Han}}\p{{P}}{{0,3}}\ ?.) | （ (?<=\p{{Han}}.{{1,40}}) ) (?=\P{{L}}{{0,9}}\p{{L}})
      (?: [^\p{{Han}}()（）] | [(（][^()（）]{{0,80}}[)）] ){{1,400}}+ [)）]
    | (?<=\p{{Hangul}}) \(\p{{Han}}+\)
    """,
    regex.IGNORECASE | regex.VERBOSE,
)
_OPENING = re.compile(r"[\[<{(（【［+]|xxx")
_AFTER_NAME = r"(?::\s|:$|：)"
_NAME = regex.compile(
    rf"([\p{{Lu}}\p{{Lo}}][\w.'-]{{0,19}}(?:(?: [\w.'-]{{1,20}})? (?!\p{{Ll}})[\w.'-]{{1,20}})?){_AFTER_NAME}"
)
_ANY_LABEL = regex.compile(rf"([^:：\n]{{1,60}}){_AFTER_NAME}")
_COLON_IN_WORD = regex.compile(r"[\p{L}\p{M}]:\p{Ll}")


def may_hold_one(transcript: str) -> bool:
    """A quick test, which most transcripts fail."""
    return _OPENING.search(transcript) is not None


def is_unintelligible(transcript: str, keep: str = "") -> bool:
    """Does it say that some of the speech could not be made out? Then no text matches the whole clip."""
    if not may_hold_one(transcript):
        return False
    return any(match[0][0] not in keep for match in _UNINTELLIGIBLE.finditer(transcript))


def remove(transcript: str, keep: str = "") -> tuple[str, list[str]]:
    """The spoken part, and the annotations that went. Those that open with a character of `keep` stay."""
    if not may_hold_one(transcript):
        return transcript, []
    removed = []

    def replacement(match: regex.Match[str]) -> str:
        if match[0][0] in keep:
            return match[0]
        if match["restored"]:
            return match[0][1:-1]
        removed.append(match[0])
        before, after = transcript[match.start() - 1 : match.start()], transcript[match.end() : match.end() + 1]
        # A Korean ending joins the word before the brackets.
        return "" if regex.fullmatch(r"\(\p{Han}+\)", match[0]) else text.gap(before, after)

    return text.clean(_ANNOTATION.sub(replacement, transcript)), removed


def named_turns(lines: Sequence[str]) -> list[tuple[str, str]]:
    """Each line's speaker and words. A name with a colon holds until the next, if a few such begin many lines.

    Programs for meetings label every line, with whatever a person calls themselves. Where a colon also stands inside
    words, it is the language's sign of length, and nothing less than that counts.
    """
    spells = sum(bool(_COLON_IN_WORD.search(line)) for line in lines) > len(lines) / 20
    for label, least_share in [(_ANY_LABEL, 0.9)] if spells else [(_ANY_LABEL, 0.9), (_NAME, 0.1)]:
        matches = [label.match(line) for line in lines]
        names = Counter(match[1] for match in matches if match)
        if names.total() >= max(3, 2 * len(names), least_share * len(lines)):
            turns, speaker = [], ""
            for line, match in zip(lines, matches, strict=True):
                speaker = match[1].strip() if match else speaker
                turns.append((speaker, line[match.end() :].strip() if match else line))
            return turns
    return [("", line) for line in lines]
