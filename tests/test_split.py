import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.data.importers.split import SplitError, split
from deepspeech_tf.data.manifests.split import SETS


def assert_apart(clips, names):
    assert set(names) >= set(SETS)
    for column in (0, 1):
        homes = {(clip[column], name) for clip, name in zip(clips, names, strict=True) if name}
        assert len(homes) == len({value for value, _ in homes})


def crowd(num_clips, num_sentences):
    """As in Common Voice, a few speakers read most of the clips."""
    rng = random.Random(0)
    speakers = rng.choices(range(300), [1 / (rank + 1) for rank in range(300)], k=num_clips)
    return [(f"speaker {who}", f"sentence {index % num_sentences}") for index, who in enumerate(speakers)]


@given(st.lists(st.tuples(st.sampled_from("ABCDE"), st.sampled_from("vwxyz")), max_size=14))
def test_a_split_is_found_whenever_one_exists(clips):
    triples = itertools.combinations(clips, 3)
    if any(all(len(set(column)) == 3 for column in zip(*triple, strict=True)) for triple in triples):
        assert_apart(clips, split(clips))
    else:
        with pytest.raises(SplitError, match="three speakers"):
            split(clips)


def test_no_clip_is_lost_when_no_sentence_recurs():
    sizes = Counter(split(crowd(2000, 2000)))
    assert sizes[None] == 0
    assert 200 <= sizes["dev"] <= 220
    assert 200 <= sizes["test"] <= 220


@pytest.mark.parametrize("num_sentences", [1000, 200, 20])
def test_sentences_read_by_many_still_leave_usable_sets(num_sentences):
    clips = crowd(2000, num_sentences)
    names = split(clips)
    assert_apart(clips, names)
    sizes = Counter(names)
    assert sizes["train"] > 900
    assert min(sizes["dev"], sizes["test"]) >= 30


def test_the_largest_speaker_is_trained_on():
    clips = [(who, f"{who}{index}") for who, size in zip("abc", (30, 90, 20), strict=True) for index in range(size)]
    assert Counter(split(clips)) == {"train": 90, "dev": 20, "test": 30}


def test_the_order_of_rows_changes_nothing():
    clips = crowd(500, 300)
    assert split(clips[::-1]) == split(clips)[::-1]
