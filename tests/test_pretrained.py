"""Training on a pretrained encoder: the range from frozen to tuned, the cache, small checkpoints and the recipe."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from corpora import events, make_csv, stored
from deepspeech_tf import api
from deepspeech_tf.checkpoints import sources
from deepspeech_tf.checkpoints.pretrained.source import open_pretrained
from deepspeech_tf.cli.main import main
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.encoded_pipeline import EncodedPipeline
from deepspeech_tf.data.encoder_cache import EncoderCache
from deepspeech_tf.models.build import build_model, named_weights, release
from deepspeech_tf.training import choice
from helpers import DATA, run_script

ENCODERS = Path(__file__).with_name("encoders")
SMALL = (
    "--head_width",
    8,
    "--head_layers",
    1,
    "--precision",
    "float32",
    "--train_batch_seconds",
    4,
    "--speed_factors",
    "0.9,1",
)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    return make_csv(folder / "train/train.csv", 6), make_csv(folder / "dev/dev.csv", 2, start=6)


def recipe(corpus, encoder, folder, *more):
    return (
        *("train", "--config", "pretrained", "--train_files", corpus[0], "--dev_files", corpus[1], *SMALL),
        *("--alphabet_config_path", DATA / "alphabet.txt", "--load_checkpoint_dir", encoder),
        *("--checkpoint_dir", folder, "--feature_cache", folder.parent / "cache", *more),
    )


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    """A head on a copy of the tiny w2v-BERT, after two epochs."""
    folder = tmp_path_factory.mktemp("frozen")
    encoder = shutil.copytree(ENCODERS / "w2v-bert", folder / "w2v-bert")
    assert main([str(word) for word in recipe(corpus, encoder, folder / "run", "--epochs", 2)]) == 0
    return folder / "run"


def own_weights(folder):
    with np.load(max(folder.glob("train-*.npz"))) as archive:
        return {name.removeprefix("weights/"): archive[name] for name in archive if name.startswith("weights/")}


def layers_of(weights):
    return {name.partition("/")[0] for name in weights}


def test_a_checkpoint_holds_what_was_trained_and_names_the_rest(run):
    assert layers_of(own_weights(run)) == {"head", "output"}
    model = stored(run).model
    assert layers_of(model.weights) == {"front_end", "layer_1", "layer_2", "layer_3", "head", "output"}
    assert model.base.sha256 == open_pretrained(ENCODERS / "w2v-bert").base.sha256
    assert events(run, "start")[0]["encoder"]["sha256"] == model.base.sha256


def test_the_whole_network_gives_what_the_cache_gave_in_training(run, corpus):
    [result] = api.evaluate(run, corpus[1], load_evaluate="last", scorer_path="")
    assert result.loss == pytest.approx(events(run)[-1]["dev_loss"], rel=0.01)


@pytest.mark.slow
def test_each_clip_is_encoded_once_at_each_speed_and_a_damaged_one_again(run, corpus, cli, tmp_path, monkeypatch):
    cache = shutil.copytree(run.parent / "cache", tmp_path / "cache")
    files = sorted(cache.glob("*/*"))
    assert len(files) == 2 * 6 + 2
    stems = [path.name.partition("-")[0] for path in files]
    damaged = files[min(range(len(files)), key=lambda n: stems.count(stems[n]))]  # a dev clip, which has one speed
    sound, encoded, encode = damaged.read_bytes(), [], EncoderCache.encode
    damaged.write_bytes(sound[:-100] + bytes(100))
    monkeypatch.setattr(EncoderCache, "encode", lambda self, clips: encoded.append(len(clips)) or encode(self, clips))
    moved = [Path(shutil.copytree(path.parent, tmp_path / path.stem)) / path.name for path in corpus]
    result = cli(*recipe(moved, ENCODERS / "w2v-bert", tmp_path / "run", "--epochs", 1))
    assert (result.code, encoded, "is damaged" in result.err) == (0, [1], True), result.err
    assert len(damaged.read_bytes()) == len(sound)


@pytest.mark.slow
def test_a_stopped_run_keeps_its_choice_and_ends_as_an_unbroken_one(run, corpus, cli, tmp_path, monkeypatch):
    chosen = choice.schedule_for(10)
    monkeypatch.setattr(choice, "schedule_for", lambda _: chosen | {"epochs": 2})
    command, calls, load = (
        recipe(corpus, ENCODERS / "w2v-bert", tmp_path / "run"),
        [],
        EncodedPipeline.load,
    )

    def fail_in_epoch_2(self, clips, indices, draws):
        if draws and draws.epoch == 1 and not calls:
            calls.append(draws)
            raise api.UserError("The disk has gone.")
        return load(self, clips, indices, draws)

    monkeypatch.setattr(EncodedPipeline, "load", fail_in_epoch_2)
    assert cli(*command).code == 2
    monkeypatch.setattr(choice, "schedule_for", lambda _: {"epochs": 3, "dropout_rate": 0.05})
    result = cli(*command)
    assert result.code == 0 and "Keeping the encoder and the settings" in result.err, result.err
    for name, value in own_weights(run).items():
        assert np.array_equal(own_weights(tmp_path / "run")[name], value), name


def test_a_full_disk_is_named_before_any_encoding(corpus, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9, 1000))
    result = cli(*recipe(corpus, ENCODERS / "w2v-bert", tmp_path / "run", "--skip_batch_test"))
    assert result.code == 2 and "--feature_cache" in result.err.splitlines()[-1]
    assert not list((tmp_path / "cache").glob("*/*"))


def test_a_bundle_needs_no_other_file_and_a_lost_or_changed_encoder_is_named(run, corpus, cli, tmp_path):
    copy, encoder = Path(shutil.copytree(run, tmp_path / "archive")), run.parent / "w2v-bert"
    clip = DATA / "en/audio/test-000.opus"
    assert cli("bundle", "--checkpoint_dir", copy).code == 0
    expected, hidden = stored(run).model.weights["layer_3/final_layer_norm/gamma"], encoder.rename(tmp_path / "hidden")
    try:
        assert np.array_equal(stored(copy).model.weights["layer_3/final_layer_norm/gamma"], expected)
        assert cli("transcribe", "--checkpoint_dir", copy, clip).code == 0
        lost = cli("transcribe", "--checkpoint_dir", run, clip)
        assert lost.code == 2 and f"needs the encoder {encoder}, which is gone" in lost.err
        shutil.copytree(ENCODERS / "w2v-bert-ctc", encoder)
        changed = cli("transcribe", "--checkpoint_dir", run, clip)
        assert changed.code == 2 and "is not the encoder that the run" in changed.err
    finally:
        shutil.rmtree(encoder, ignore_errors=True)
        hidden.rename(encoder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder", "flags", "trained"),
    [
        ("whisper", ("--freeze_source_layers", 3, "--head", "gru"), {"layer_3", "layer_4", "head", "output"}),
        ("xls-r", ("--freeze_source_layers", 0, "--drop_source_layers", 3), {"front_end", "layer_1", "head", "output"}),
        ("w2v-bert", ("--freeze_epochs", 1, "--drop_source_layers", 3), {"front_end", "layer_1", "head", "output"}),
    ],
)
def test_the_layers_that_are_not_frozen_train_and_the_model_exports(corpus, cli, tmp_path, encoder, flags, trained):
    result = cli(
        *recipe(corpus, ENCODERS / encoder, tmp_path / "run", "--epochs", 2, *flags, "--export_dir", tmp_path / "x")
    )
    assert result.code == 0, result.err
    published, tuned = open_pretrained(ENCODERS / encoder).weights, own_weights(tmp_path / "run")
    assert layers_of(tuned) == trained
    assert f"Built on ` {encoder} `" in next((tmp_path / "x").glob("*.md")).read_text()
    for name in tuned.keys() & published.keys():
        # A key's bias moves all of a query's scores alike, so it has no gradient.
        assert name.endswith("k_proj/bias") or 0 < np.abs(tuned[name] - published[name]).max() < 0.01, name


@pytest.mark.slow
def test_a_published_recogniser_fine_tunes_to_a_new_alphabet_and_carries_its_licence(cli, tmp_path):
    russian = make_csv(tmp_path / "ru/train.csv", 4, "ru")
    result = cli(
        *("train", "--load_checkpoint_dir", ENCODERS / "mms", "--checkpoint_dir", tmp_path / "run", "--epochs", 1),
        *("--train_files", russian, "--drop_source_layers", 1, "--freeze_source_layers", 4, "--keep_shared_labels"),
    )
    assert result.code == 0 and "is cc-by-nc-4.0. It binds every model" in result.err, result.err
    model = stored(tmp_path / "run").model
    assert "д" in model.alphabet.labels and layers_of(own_weights(tmp_path / "run")) == {"layer_4", "output"}
    assert (
        "cc-by-nc-4.0" in cli("transcribe", "--checkpoint_dir", tmp_path / "run", DATA / "ru/audio/test-000.opus").err
    )


@pytest.mark.slow
def test_a_run_of_ours_moves_on_to_another_language_with_its_head(run, cli, tmp_path):
    russian = make_csv(tmp_path / "ru/train.csv", 4, "ru")
    flags = ("--load_checkpoint_dir", run, "--checkpoint_dir", tmp_path / "run", "--epochs", 0)
    result = cli("train", "--config", "pretrained", "--train_files", russian, *flags)
    assert result.code == 0, result.err
    before, after = stored(run, "best").model.weights, own_weights(tmp_path / "run")
    assert {name for name in after if np.array_equal(after[name], before[name])} == {
        n for n in after if n.startswith("head/")
    }


@pytest.mark.slow
def test_the_recipe_needs_no_dev_set_and_takes_a_clip_of_over_30_s(cli, tmp_path):
    import soundfile

    soundfile.write(tmp_path / "long.wav", np.tile(np.load(ENCODERS / "speech.npy"), 17), 16000)
    (tmp_path / "train.csv").write_text("wav_filename,transcript\nlong.wav," + "open the door " * 17)
    flags = ("--load_checkpoint_dir", ENCODERS / "whisper", "--checkpoint_dir", tmp_path / "run", "--epochs", 1)
    result = cli("train", "--config", "pretrained", "--train_files", tmp_path / "train.csv", *flags)
    assert result.code == 0 and "No effect" not in result.err, result.err
    assert np.isfinite(events(tmp_path / "run")[0]["train_loss"])


@pytest.mark.slow
def test_tune_searches_from_the_recipe(corpus, tmp_path):
    (tmp_path / "space.yaml").write_text("learning_rate: [0.001, 0.003]\n")
    _, *flags = recipe(corpus, ENCODERS / "w2v-bert", tmp_path / "search", "--epochs", 1)
    result = run_script("tune", *flags, "--search_space", tmp_path / "space.yaml", "--n_trials", 1)
    assert result.code == 0 and (tmp_path / "search/best.yaml").is_file(), result.err


@pytest.mark.slow
def test_two_workers_and_speed_work_as_for_any_family(corpus, cli, tmp_path):
    name, *flags = recipe(corpus, ENCODERS / "w2v-bert", tmp_path / "run", "--epochs", 1)
    result = run_script(name, *flags, "--local_workers", 2)
    assert result.code == 0 and events(tmp_path / "run")[0]["replicas"] == 2, result.err
    name, *flags = recipe(corpus, ENCODERS / "w2v-bert", tmp_path / "other", "--seconds", 1, "--json")
    assert json.loads(cli("speed", *flags).out)["step_audio_seconds_per_second"] > 0


def test_an_encoder_without_an_output_layer_says_how_to_train_one(cli):
    result = cli("transcribe", "--checkpoint_dir", ENCODERS / "whisper", DATA / "en/audio/test-000.opus")
    assert result.code == 2 and "has no CTC output layer" in result.err and "--config pretrained" in result.err


@pytest.mark.slow
def test_an_augmentation_that_a_waveform_cannot_have_is_refused(corpus, cli, tmp_path):
    result = cli(*recipe(corpus, ENCODERS / "xls-r", tmp_path / "run", "--augment", "frequency_mask"))
    assert result.code == 2 and "this model reads the waveform" in result.err


def test_a_released_network_holds_no_values(run):
    network = build_model(*sources.load_for_use(Config.of(checkpoint_dir=str(run))))
    release(network)
    assert not sum(weight.numpy().size for weight in named_weights(network).values())


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_constant_layers_hold_their_kernels_in_16_bits_and_give_the_same_logits(run, precision):
    spec, weights = sources.load_for_use(Config.of(checkpoint_dir=str(run)))
    features = spec.extractor(np.load(ENCODERS / "speech.npy"))[None]
    plain, lean = (build_model(spec, weights, precision=precision, constant=each) for each in ((), ["layer_1"]))
    halved = [name for name, weight in named_weights(lean).items() if weight.dtype == precision]
    assert halved and all(name.startswith("layer_1/") and name.endswith("/kernel") for name in halved)
    assert np.array_equal(*(each((features, np.array([features.shape[1]])))[0] for each in (plain, lean)))
