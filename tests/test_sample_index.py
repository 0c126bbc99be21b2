import tracemalloc

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.data.manifests.csv import iterate_csv
from deepspeech_tf.data.manifests.index import SampleIndex, Selection
from deepspeech_tf.data.manifests.listing import read_listings
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.data.manifests.sdb import SdbSample

PATHS = st.text("a/я\udcff", max_size=4)
FIELDS = (PATHS, st.text(max_size=4), PATHS, st.integers(0, 2**40))
SAMPLES = st.builds(Sample, *FIELDS) | st.builds(SdbSample, *FIELDS, st.integers(0), st.integers(0), st.booleans())


@settings(max_examples=40)
@given(st.lists(SAMPLES, min_size=1, max_size=6), st.slices(6))
def test_an_index_and_a_selection_of_it_act_as_a_list(samples, part):
    index = SampleIndex(samples)
    assert (list(index), index[-1], index[part]) == (samples, samples[-1], samples[part])
    backwards = Selection(index, np.arange(len(samples))[::-1])
    assert (backwards[0], list(backwards[part])) == (samples[-1], samples[::-1][part])
    assert list(Selection(backwards, np.array([0, 0]))) == [samples[-1]] * 2


def test_rows_take_little_more_memory_than_their_file(tmp_path):
    path = tmp_path / "set.csv"
    rows = (f"clips/common_voice_en_{row}.mp3,{'a sentence ' * 5}{row}\n" for row in range(20000))
    path.write_text("wav_filename,transcript\n" + "".join(rows))
    next(iterate_csv(str(path)))  # libraries that are imported on first use do not count
    tracemalloc.start()
    (listing,) = read_listings(DataOptions(train_files=(str(path),)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(listing.samples) == 20000
    assert peak < 1.7 * path.stat().st_size
