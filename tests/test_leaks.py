"""No flattering score: clips are known by their content, and a run keeps to its own data and its own files."""

import json
import shlex
import shutil

import numpy as np
import pytest
import soundfile

from corpora import TINY, demo_rows, events, make_csv, stored
from deepspeech_tf import api
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.checkpoints.archive import write_checkpoint
from deepspeech_tf.checkpoints.sources import spec_of
from deepspeech_tf.cli.main import main
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.audio.reading import read_audio
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.data.manifests.probe import probe_clips
from deepspeech_tf.data.manifests.sample import Sample
from helpers import DATA, run_script
from released import record

FLAGS = (*TINY, "--epochs", 1, "--alphabet_config_path", DATA / "alphabet.txt")


def write_clips(path, count, start=0, extension="wav", rate=16000, gain=1):
    """A CSV of demo clips as 16-bit files. Returns its rows."""
    rows = []
    path.parent.mkdir(parents=True, exist_ok=True)
    for number, (audio, text) in enumerate(demo_rows(count, start=start), start):
        clip = path.parent / f"{number}.{extension}"
        soundfile.write(clip, (read_audio(audio, rate).samples * gain * 30000).astype(np.int16), rate)
        rows.append((str(clip), text))
    write_csv(path, rows)
    return rows


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run on four clips. Its dev set repeats one of them and its test set three, each in another disguise."""
    folder = tmp_path_factory.mktemp("it's mine")
    trained, new = write_clips(folder / "train.csv", 4), write_clips(folder / "new.csv", 4, start=4)
    shutil.copy(trained[0][0], folder / "copy.wav")
    (folder / "link.wav").symlink_to(trained[1][0])
    converted = write_clips(folder / "flac" / "all.csv", 1, start=2, extension="flac")
    copy, link = (str(folder / "copy.wav"), "another text"), (str(folder / "link.wav"), trained[1][1])
    write_csv(folder / "dev.csv", [*new[:2], copy])
    write_csv(folder / "test.csv", [*new[2:], copy, link, *converted])
    sets = [f"--{role}_files={folder / role}.csv" for role in ("train", "dev", "test")]
    words = ("train", *sets, *FLAGS, "--checkpoint_dir", folder / "run", "--test_output_file", folder / "out.json")
    assert main([str(word) for word in words]) == 0
    return folder


@pytest.fixture
def run(first, tmp_path):
    return shutil.copytree(first / "run", tmp_path / "my run")


def test_copies_of_training_clips_are_left_out_and_counted_everywhere(first):
    (dev,), (test,) = events(first / "run", "start")[0]["sets"], events(first / "run", "test")
    assert [(each["clips"], each["left_out"], each["trained_on"]) for each in (dev, test)] == [(2, 1, 0), (2, 3, 0)]
    clips = json.loads((first / "out.json").read_text())
    assert [(clip["trained_on"], clip["set"]["left_out"]) for clip in clips] == [(False, 3)] * 2
    page = (first / "run" / "report.html").read_text()
    assert ("Left out: 1 clip " in page, "Left out: 3 clips" in page, first.name[-6:] in page) == (True, True, False)


def test_evaluate_scores_them_under_a_label(cli, first, tmp_path):
    flags = ("--checkpoint_dir", stored(first / "run").path, "--test_output_file", tmp_path / "out.json")
    assert "trained on 3 of these 5 clips" in cli("evaluate", "--test_files", first / "test.csv", *flags).out
    labelled = [clip["wav_filename"] for clip in json.loads((tmp_path / "out.json").read_text()) if clip["trained_on"]]
    assert sorted(labelled) == [str(first / name) for name in ("copy.wav", "flac/2.flac", "link.wav")]


def test_a_set_of_nothing_but_training_clips_is_kept_and_labelled(cli, first, run):
    sets = [f"--{role}_files={first / 'train.csv'}" for role in ("train", "dev", "test")]
    result = cli("train", *sets, *FLAGS, "--checkpoint_dir", run)
    assert ["trained on 4 of these 4 clips" in text for text in (result.out, result.err)] == [True, True]
    assert events(run, "test")[-1]["trained_on"] == 4
    page = (run / "report.html").read_text()
    assert ("Test WER, trained on" in page, "Dev WER, trained on" in page) == (True, True)
    curves = next(line for line in result.err.splitlines() if "tensorboard" in line).partition("curves: ")[2]
    assert len(shlex.split(curves)) == 3


def test_other_data_stops_and_fine_tuning_remembers_both(cli, first, run, tmp_path):
    before, flags = contents(run), ("train", "--train_files", first / "new.csv", *FLAGS)
    result = cli(*flags, "--checkpoint_dir", run)
    assert (result.code, f"--load_checkpoint_dir '{run}' and a new" in result.err) == (2, True)
    assert contents(run) == before

    assert cli(*flags, "--load_checkpoint_dir", run, "--save_checkpoint_dir", tmp_path / "tuned").code == 0
    (evaluation,) = api.evaluate(tmp_path / "tuned", first / "test.csv")
    assert (evaluation.trained_on, len(evaluation.clips)) == (5, 5)
    back = cli("train", "--train_files", first / "train.csv", *FLAGS, "--checkpoint_dir", tmp_path / "tuned")
    assert "trained on other data" in back.err


def test_a_corpus_that_was_moved_corrected_grown_and_cut_resumes(cli, first, run, tmp_path):
    rows = write_clips(tmp_path / "moved" / "all.csv", 12, start=1)
    write_csv(csv := tmp_path / "moved" / "train.csv", [(audio, f"{text} now") for audio, text in rows])
    result = cli("train", "--train_files", csv, "--test_files", first / "test.csv", *FLAGS, "--checkpoint_dir", run)
    assert (result.code, "Resuming from" in result.err) == (0, True)
    assert "trained on 5 of these 5" in result.out  # one of them is no longer in the training set


def checked(samples):
    probes = [probe for _, probe in probe_clips(samples, 16000)]
    seconds = np.array([probe.num_samples / 16000 for probe in probes])
    ids = np.array([probe.content_id for probe in probes], np.uint64)
    return ClipSet("train", "", samples, seconds * 50, seconds, ids, np.full(len(samples), 8000.0))


def test_a_corpus_with_new_samples_under_its_old_names_is_no_other_data(first, tmp_path):
    write_clips(tmp_path / "quieter.csv", 4, gain=0.5)
    old, new = (
        TrainingData().extended(checked(read_csv(str(path))))
        for path in (first / "train.csv", tmp_path / "quieter.csv")
    )
    assert (len(np.intersect1d(old.latest, new.latest)), old.shared_with(new)) == (0, 4)


@pytest.mark.parametrize("seconds", [10, 601], ids=["short", "too long for a clip"])
def test_segments_that_overlap_in_a_recording_or_its_copy_are_leaks(tmp_path, seconds):
    for name, seed in (("talk.wav", 0), ("copy.flac", 0), ("other.wav", 1)):
        noise = np.random.default_rng(seed).integers(-9000, 9000, 4000 * seconds, np.int16)
        soundfile.write(tmp_path / name, noise, 4000)

    def parts(*places):
        return checked([Sample(str(tmp_path / name), "a", "", 0, start=start, end=end) for name, start, end in places])

    trained = TrainingData().extended(parts(("talk.wav", 1, 3), ("talk.wav", 7, 8)))
    overlapping = [("talk.wav", 2, 4), ("copy.flac", 6, 9), ("copy.flac", 1.5, 2)]
    apart = [("talk.wav", 3, 5), ("talk.wav", 5, 7.05), ("other.wav", 1, 3)]
    assert trained.covers(parts(*overlapping, *apart)).tolist() == [True] * 3 + [False] * 3
    if seconds == 10:
        whole = parts(("copy.flac", None, None))
        assert trained.covers(whole).all()
        assert TrainingData().extended(whole).covers(parts(*apart)).tolist() == [True, True, False]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A run of checkpoint format 2 beside its corpus. Returns the command that resumes it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(record.HERE / "format-2" / "run", "run")
    flags = json.loads((record.HERE / "format-2" / "expected.json").read_text())["flags"]
    return ("train", *record.write_corpus(), *flags)


def test_an_older_run_knows_its_data_by_its_config(cli, released, tmp_path):
    shutil.copytree("corpus", "copies")
    assert api.evaluate("run", "copies/train.csv")[0].trained_on == 8
    result = cli(*released[:1], *released[3:], "--train_files", make_csv(tmp_path / "other" / "dev.csv", 3, start=8))
    assert (result.code, "trained on other data" in result.err) == (2, True)


@pytest.mark.slow
def test_an_older_run_whose_data_is_gone_keeps_its_model(cli, released, tmp_path):
    last = stored(tmp_path / "run").path
    before = last.read_bytes()
    (tmp_path / "corpus" / "train.csv").unlink()
    result = cli(*released[:1], *released[3:], "--train_files", "corpus/dev.csv")
    assert (result.code, "too old to tell" in result.err) == (0, True)
    assert (last.exists(), last.with_name(f"earlier_{last.name}").read_bytes()) == (False, before)
    assert not list(last.parent.glob("deepspeech-tf-*"))


def test_evaluate_names_narrow_audio_and_sentences_that_the_scorer_has_seen(cli, first, tmp_path):
    write_clips(tmp_path / "phone.csv", 6, start=20, rate=8000)
    scorer = ("--text", tmp_path / "phone.csv", "--alphabet_config_path", DATA / "alphabet.txt")
    assert cli("build_scorer", *scorer, "--output", tmp_path / "lm.scorer").code == 0
    flags = ("--checkpoint_dir", first / "run", "--scorer_path", tmp_path / "lm.scorer", "--beam_width", 4)
    result = cli(
        "evaluate", *flags, "--test_files", tmp_path / "phone.csv", "--test_output_file", tmp_path / "out.json"
    )
    assert ("6 of the 6 clips" in result.err, "resample[" in result.err) == (True, True)
    seen = json.loads((tmp_path / "out.json").read_text())[0]["set"]["seen_by_scorer"]
    assert (seen > 3, f"The scorer has seen {seen} of these 6 sentences" in result.out) == (True, True)
    assert not any("kHz" in warning for warning in api.evaluate(first / "run", first / "new.csv")[0].warnings)


@pytest.mark.slow
def test_a_run_that_writes_nothing_says_so_with_the_cause(cli, first, tmp_path):
    checkpoint = stored(first / "run")
    model, blank_wins = checkpoint.model, {"layer_6/bias": np.eye(29, dtype=np.float32)[-1] * 50}
    with (tmp_path / "mute.npz").open("wb") as file:
        spec = spec_of(model, Config.of(), model.alphabet)
        write_checkpoint(file, spec, model.weights | blank_wins, {}, checkpoint.progress)
    sets = ("--train_files", first / "train.csv", "--test_files", first / "new.csv")
    result = cli("train", *sets, *FLAGS, "--load_checkpoint_dir", tmp_path / "mute.npz", "--checkpoint_dir", tmp_path)
    for text in (result.err, str(events(tmp_path, "test")[0]["notes"]), (tmp_path / "report.html").read_text()):
        assert ("is empty" in text, "too little training" in text) == (True, True)


@pytest.mark.slow
def test_the_users_files_in_the_run_folder_are_kept(cli, first, tmp_path):
    own = {
        "config.yaml": "# my notes\nn_hidden: 8\nepochs: 1\ntrain_batch_size: 4\n",
        "report.html": "<!doctype html><p>my page",
        "metrics.jsonl": '{"event": "epoch", "epoch": 9, "step": 9}\n',
        "alphabet.txt": "x\n",
        "finished.json": "[1]",
    }
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    command = ("train", "--train_files", first / "train.csv", "--config", tmp_path / "config.yaml")
    for more, epochs in (((), 1), ((), 2), (("--load_train", "init", "--epochs", 0), 0)):
        assert cli(*command, *more, "--checkpoint_dir", tmp_path).code == 0
        assert len(runlog.read_run(tmp_path).events("epoch")) == epochs
    assert {name: (tmp_path / name).read_text() for name in own} == own
    assert runlog.read_run(tmp_path / "earlier-run-1").config["train_files"] == [str(first / "train.csv")]
    assert "n_hidden" in (tmp_path / "deepspeech-tf-report.html").read_text()


def test_our_own_config_is_brought_up_to_date_until_someone_edits_it(run):
    text = (run / "config.yaml").read_text()
    runlog.write_config(run, newer := text.replace("epochs: 1\n", "epochs: 2\n"))
    assert (run / "config.yaml").read_text() == newer != text
    (run / "config.yaml").write_text(edited := text.replace("epochs: 1\n", "epochs: 3\n"))
    runlog.write_config(run, text)
    assert ((run / "config.yaml").read_text(), runlog.read_run(run).config["epochs"]) == (edited, 1)


@pytest.mark.slow
def test_a_scorer_is_not_tuned_on_training_clips(cli, first, tmp_path):
    scorer = tmp_path / "lm.scorer"
    text = ("--text", DATA / "en" / "dev.csv", "--alphabet_config_path", DATA / "alphabet.txt")
    assert cli("build_scorer", *text, "--output", scorer).code == 0
    flags = ("--checkpoint_dir", first / "run", "--dev_files", first / "test.csv", "--beam_width", 2)
    result = cli("tune", *flags, "--scorer_path", scorer)
    assert (result.code, "Left out 3 of the 5 clips" in result.err) == (0, True), result.err


@pytest.mark.slow
def test_workers_leave_out_what_only_the_chiefs_checkpoint_knows_of(first, tmp_path):
    sets = ("--train_files", make_csv(tmp_path / "more.csv", 4, start=30), "--dev_files", first / "test.csv")
    folders = ("--load_checkpoint_dir", first / "run", "--save_checkpoint_dir", tmp_path / "run")
    result = run_script("train", *sets, *FLAGS, *folders, "--dev_batch_size", 1, "--local_workers", 2, cwd=tmp_path)
    assert result.code == 0, result.err
    write_csv(tmp_path / "clean.csv", read_csv(str(first / "test.csv"))[:2])
    (clean,) = api.evaluate(tmp_path / "run", tmp_path / "clean.csv")
    assert events(tmp_path / "run")[0]["dev_loss"] == pytest.approx(clean.loss, rel=1e-4)
