"""--unlabelled_files: what is drafted, what is kept, and resuming."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from corpora import TINY, demo_rows, events, make_csv, stored
from deepspeech_tf import api, job
from deepspeech_tf.cli.main import main
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.encoder_cache import EncoderCache
from deepspeech_tf.data.manifests import unlabelled
from deepspeech_tf.data.manifests.csv import read_csv
from deepspeech_tf.data.manifests.listing import probed_set
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.self_training import folder as round_folder
from deepspeech_tf.self_training.drafting import Rated, most_confident
from deepspeech_tf.training import choice, resume
from deepspeech_tf.training.trainer import Trainer
from helpers import DATA

pytestmark = pytest.mark.slow

RATE = 16000


def join(path, rows):
    """One recording of these clips, with pauses. Returns where each lies, in seconds."""
    parts, places = [], []
    for audio, _ in rows:
        clip, start = reading.read_audio(audio, RATE).samples, sum(map(len, parts)) + RATE
        parts += [np.zeros(RATE), clip]
        places.append((start / RATE, (start + len(clip)) / RATE))
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(parts), RATE)
    return places


def clips_of(samples):
    return probed_set("some", samples, RATE)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The recording in field/ has four new clips, a dev clip and a test clip."""
    folder = tmp_path_factory.mktemp("corpus")
    for name, count, start in (("train", 4, 0), ("dev", 2, 4), ("test", 2, 6), ("more", 4, 8)):
        make_csv(folder / name / "clips.csv", count, start=start)
    join(folder / "field/day 1/talk.flac", [*demo_rows(4, start=12), *demo_rows(2, start=5)])
    return folder


def speech(corpus, *paths, held_out=None, max_skipped_share=0.05):
    train = clips_of(read_csv(str(corpus / "train/clips.csv")))
    held_out = held_out or [each for name in ("dev", "test") for each in read_csv(str(corpus / name / "clips.csv"))]
    listed = unlabelled.list_audio([str(path) for path in paths])
    return list(unlabelled.speech_of(listed, train, clips_of(held_out), max_skipped_share).samples)


def heard(pieces, places):
    """The numbers of the places that some piece reaches into."""
    return [
        number
        for number, (start, end) in enumerate(places)
        if any(piece.start < end and start < piece.end for piece in pieces)
    ]


def test_clips_stay_whole_lose_their_text_and_count_once(corpus, tmp_path):
    bare = tmp_path / "bare.csv"
    bare.write_text("wav_filename\n" + "\n".join(path for path, _ in demo_rows(13)))  # with train, dev and test
    found = speech(corpus, corpus / "more/clips.csv", bare, corpus / "more")
    assert sorted(Path(each.name).name for each in found) == [Path(path).name for path, _ in demo_rows(5, start=8)]
    assert {each.transcript for each in found} == {""}


@pytest.mark.parametrize("name", ["talk.wav", "talk.mp3"])
def test_dev_and_test_clips_that_were_cut_from_a_recording_are_left_out_of_it(corpus, tmp_path, name):
    rows = demo_rows(20)
    places = join(tmp_path / name, [rows[12], rows[4], rows[13], rows[14], rows[7], rows[15]])
    assert heard(speech(corpus, tmp_path), places) == [0, 2, 3, 5]


def test_dev_segments_of_the_same_recording_are_left_out_and_a_row_keeps_to_its_times(corpus, tmp_path):
    places = join(tmp_path / "talk.wav", demo_rows(6, start=12))
    (tmp_path / "part.csv").write_text(f"wav_filename,start,end\ntalk.wav,{places[1][0]},{places[4][1]}\n")
    dev = [Sample(str(tmp_path / "talk.wav"), "text", "dev.csv", 2, start=places[2][0], end=places[2][1])]
    assert heard(speech(corpus, tmp_path / "part.csv", held_out=dev), places) == [1, 3, 4]


def test_a_recording_too_long_for_a_clip_is_cut(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CLIP_S", 8)
    monkeypatch.setattr("deepspeech_tf.data.manifests.leaks._OPENING_S", 5)
    places = join(tmp_path / "talk.wav", demo_rows(6, start=12))
    assert heard(speech(corpus, tmp_path / "talk.wav"), places) == [0, 1, 2, 3, 4, 5]


def test_a_broken_recording_in_a_folder_stops_the_run_or_is_skipped(corpus, tmp_path):
    shutil.copytree(corpus / "more", tmp_path, dirs_exist_ok=True)
    (tmp_path / "broken.WAV").write_text("<html>")
    (tmp_path / "._hidden.wav").write_text("macOS")
    with pytest.raises(api.UserError, match=r"(?s)1 of 5 recordings.*broken.WAV.*--max_skipped_share 0.2"):
        speech(corpus, tmp_path)
    assert len(speech(corpus, tmp_path, max_skipped_share=0.2)) == 4


def test_the_most_confident_drafts_make_up_the_share_of_the_seconds():
    rated = [Rated(name, *figures) for name, figures in {"a": (2, 0.5), "b": (6, 0.9), "c": (2, 0.1)}.items()]
    chosen = {share: "".join(each.draft for each in most_confident(rated, share)) for share in (0.01, 0.8, 1)}
    assert (chosen, most_confident([], 0.8)) == ({0.01: "b", 0.8: "ba", 1: "bac"}, [])


def command(corpus, run, *more, unlabelled=("field", "more/clips.csv")):
    """One update leaves a network that babbles. More training stops that, which lowers its CER."""
    return (
        *("train", *TINY, "--epochs", 1, "--learning_rate", 0.005, "--checkpoint_dir", run, "--skip_batch_test"),
        *(word for name in ("train", "dev", "test") for word in (f"--{name}_files", corpus / name / "clips.csv")),
        *(word for name in unlabelled for word in ("--unlabelled_files", corpus / name)),
        *("--alphabet_config_path", DATA / "alphabet.txt", "--greedy", *more),
    )


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--local_workers", 2), "--local_workers"),
        (("--limit_train", 2), "--limit_train"),
        (("--unlabelled_files", "nowhere.wav"), "nowhere.wav does not exist"),
        (("--unlabelled_files", DATA / "alphabet.txt"), "wav_filename"),
        (("--unlabelled_files", Path(__file__).with_name("encoders")), "holds no recordings"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(corpus, cli, tmp_path, flags, named):
    result = cli(*command(corpus, tmp_path / "run", *flags))
    assert (result.code, named in result.err, (tmp_path / "run").exists()) == (2, True, False), result.err


def test_it_needs_a_dev_set_of_its_own_and_new_speech(corpus, tmp_path):
    train, dev, more = (corpus / name / "clips.csv" for name in ("train", "dev", "more"))
    for dev_files, files, cause in (
        ((), more, "needs --dev_files"),
        (train, more, "Every clip"),
        (dev, dev, "no speech"),
    ):
        with pytest.raises(api.UserError, match=cause):
            api.train(train_files=train, dev_files=dev_files, unlabelled_files=files, checkpoint_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept") / "run"
    assert main([str(word) for word in command(corpus, folder, "--drafts_epochs", 3)]) == 0
    return folder


def same_weights(one, other):
    one, other = (stored(each, "auto").model.weights for each in (one, other))
    return all(np.array_equal(one[name], other[name]) for name in one)


def test_the_better_model_becomes_the_runs_and_is_the_one_tested(run, corpus):
    [outcome], [test] = events(run, "self_training"), events(run, "test")
    assert outcome["kept"] and outcome["dev_after"]["cer"] < outcome["dev_before"]["cer"]
    assert same_weights(run, run / "self-training-1/with-drafts")
    assert (test["clips"], test["trained_on"], test["left_out"]) == (2, 0, 0)
    assert test["checkpoint"] == stored(run, "auto").model.description
    [first] = api.evaluate(run / "self-training-1/first-model", corpus / "dev/clips.csv")
    assert first.cer == pytest.approx(outcome["dev_before"]["cer"])


def test_drafts_are_marked_and_never_pass_for_transcripts(run, corpus):
    path = run / "self-training-1/drafts.csv"
    drafts = read_manifest(str(path), labelled=False)
    assert path.read_text().count("model-labelled") == len(drafts) == events(run, "start")[-1]["model_labelled_clips"]
    with pytest.raises(api.UserError, match="draft"):
        read_csv(str(path))
    before, after = (stored(each).model.trained_on for each in (run / "self-training-1/first-model", run))
    assert np.array_equal(before.words, after.words)
    assert after.covers(clips_of(drafts)).all() and not before.covers(clips_of(drafts)).any()


def test_a_finished_run_is_not_trained_again_and_stays_if_the_drafts_do_not_help(corpus, cli, tmp_path):
    run, idle = tmp_path / "run", ("--learning_rate", 1e-12)
    assert cli(*command(corpus, run, *idle, unlabelled=())).code == 0
    before = {path.name: path.read_bytes() for path in run.glob("*.npz")}
    result = cli(*command(corpus, run, *idle))
    assert result.code == 0 and "no better" in result.err and result.out.count("CER:") >= 1, result.err
    assert {path.name: path.read_bytes() for path in run.glob("*.npz")} == before
    assert [each["kept"] for each in events(run, "self_training")] == [False]


def test_the_same_command_resumes_at_every_stage(run, corpus, cli, tmp_path, monkeypatch):
    calls = collections.Counter()

    def fail(owner, name, when):
        original = getattr(owner, name)

        def failing(*args, **options):
            calls[name] += 1
            if calls[name] in when:
                raise OSError(5, "The power has gone")
            return original(*args, **options)

        monkeypatch.setattr(owner, name, failing)

    fail(round_folder, "_copy_file", (2,))  # while the round is being made
    fail(Trainer, "_end_epoch", (3,))  # in the second training
    fail(job, "finish", (1,))  # after the better model has taken over
    codes = [
        cli(*command(corpus, tmp_path / "run", "--drafts_epochs", 3, "--load_train", "init")).code for _ in range(4)
    ]
    assert codes == [2, 2, 2, 0]
    assert same_weights(run, tmp_path / "run")
    assert [len(events(tmp_path / "run", name)) for name in ("epoch", "self_training", "test")] == [4, 1, 1]


def test_a_frozen_encoder_hears_each_piece_once(corpus, tmp_path, monkeypatch):
    encoded, put = [], EncoderCache.put
    monkeypatch.setattr(EncoderCache, "put", lambda self, name, clip: encoded.append(name) or put(self, name, clip))
    monkeypatch.setattr("deepspeech_tf.models.heads.BLANK_BIAS", 0.0)  # so that an untrained head writes something
    [result] = api.train(
        config="pretrained",
        load_checkpoint_dir=Path(__file__).with_name("encoders") / "w2v-bert",
        checkpoint_dir=tmp_path / "run",
        feature_cache=tmp_path / "cache",
        alphabet_config_path=DATA / "alphabet.txt",
        unlabelled_files=corpus / "more",
        speed_factors="0.9,1,1.1",
        **{f"{name}_files": corpus / name / "clips.csv" for name in ("train", "dev", "test")},
        head_width=8,
        head_layers=1,
        precision="float32",
        epochs=1,
        skip_batch_test=True,
    )
    assert events(tmp_path / "run", "self_training")[0]["model_labelled_clips"] and len(result.clips) == 2
    counts = collections.Counter(int(name.partition("-")[0], 16) for name in encoded)
    assert [counts[each] for each in clips_of(read_csv(str(corpus / "more/clips.csv"))).content_ids.tolist()] == [1] * 4
    assert len(set(encoded)) == 3 * 4 + 2 + 2 + 4  # the transcribed clips have three speeds

    # The run goes on from the kept model, and the dropout that the recipe chose is not taken for a forgotten flag.
    warnings = []
    monkeypatch.setattr(resume.log, "warning", lambda *words: warnings.append(words))
    again = {"train_files": corpus / "train/clips.csv", "speed_factors": 1, "train_batch_seconds": 18}
    config = Config.of(config="pretrained", checkpoint_dir=tmp_path / "run", **again)
    initial = resume.initial_state(choice.with_choice(config, [], None, has_gpu=False), [])
    assert (initial.was_finished, warnings) == (True, [])
