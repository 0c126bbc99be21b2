"""A reference and a model's transcript, with the wrong words marked and the wrong letters within them."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence

from rapidfuzz.distance import Levenshtein

from deepspeech_tf.tools.report.markup import Markup, join, tag


def _letters(text: str) -> list[str]:
    """Each letter with its combining marks, which a tag between them would tear off."""
    letters: list[str] = []
    for character in text:
        if letters and unicodedata.category(character)[0] == "M":
            letters[-1] += character
        else:
            letters.append(character)
    return letters


def _stretches(one: Sequence[str], other: Sequence[str], glue: str) -> Iterator[tuple[bool, str, str]]:
    """(are they equal, part of one, part of the other), by fewest edits, as error rates count them."""
    for equal, group in itertools.groupby(Levenshtein.opcodes(one, other), lambda edit: edit.tag == "equal"):
        edits = list(group)
        yield (
            equal,
            glue.join(one[edits[0].src_start : edits[-1].src_end]),
            glue.join(other[edits[0].dest_start : edits[-1].dest_end]),
        )


def marked(reference: str, heard: str) -> tuple[Markup, Markup]:
    sides: tuple[list[Markup], list[Markup]] = ([], [])
    for equal, *words in _stretches(reference.split(), heard.split(), " "):
        letters = list(_stretches(_letters(words[0]), _letters(words[1]), ""))
        for side, name in enumerate(("del", "ins")):
            if words[side]:
                parts = ((same, pair[side]) for same, *pair in letters if pair[side])
                content = join(part if same else tag("b", part) for same, part in parts)
                sides[side].append(content if equal else tag(name, content))
    return Markup(" ".join(sides[0])), Markup(" ".join(sides[1]))
