"""What transcribers write beside the speech: [noise], <laugh>, (xxx), and guides to pronunciation."""

import re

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
