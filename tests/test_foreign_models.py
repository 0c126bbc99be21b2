"""Checkpoints and published models of DeepSpeech and Coqui STT load, or the message says what to do."""

import contextlib
import gzip
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from deepspeech_tf import console
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.original.contract import pack_alphabet, unpack_alphabet
from deepspeech_tf.checkpoints.original.foreign import holds_foreign, open_foreign
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.data.audio import reading
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.build import build_model
from helpers import ORIGINAL, ROOT, needs_shared
from original_models import (
    CELL,
    frozen_graph,
    memory_mapped,
    metadata,
    original_logits,
    original_tflite,
    point_at,
    random_variables,
    write_checkpoint,
)

LABELS = (" ", "ж", "a", "語")
DESCRIBED = metadata([label.encode() for label in LABELS])
MFCCS = np.random.default_rng(1).normal(0, 4, (30, 26)).astype(np.float32)
WRITERS = {
    "pb": lambda *model: frozen_graph(*model).SerializeToString(),
    "pbmm": lambda *model: memory_mapped(frozen_graph(*model)),
    "tflite": original_tflite,
}


@pytest.fixture(autouse=True)
def _notices_on_stderr():
    console.configure(log_level=1)


def logits_of(model, mfccs):
    return model((mfccs[None], np.array([len(mfccs)])))[0][0].numpy()


def load(path, **flags):
    spec, weights = load_for_use(Config.of(checkpoint_dir=path, **flags))
    return spec, build_model(spec, weights)


def chosen(path, which="auto"):
    return open_foreign(path, which).description.split(" (")[0].rpartition("/")[2]


@pytest.fixture
def run(tmp_path):
    """A folder as a training run leaves it."""
    for name in ("best_dev-9", "best_dev-20", "train-90", "train-100"):
        write_checkpoint(tmp_path / "run" / name, random_variables(classes=29))
    return tmp_path / "run"


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("cudnn", [False, True])
def test_checkpoint_gives_the_original_networks_logits(tmp_path, layer_norm, cudnn):
    variables = random_variables(width=12, classes=29, layer_norm=layer_norm)
    blob = {"cudnn_lstm/opaque_kernel": np.ones(8 * 12 * 13, np.float32)} if cudnn else {}
    write_checkpoint(tmp_path / "train-5", variables | blob)
    spec, model = load(tmp_path)
    assert (spec.model.n_hidden, spec.model.layer_norm) == (12, layer_norm)
    assert ("cuDNN" in open_foreign(tmp_path, "auto").description) == cudnn
    np.testing.assert_allclose(logits_of(model, MFCCS), original_logits(variables, MFCCS), atol=2e-4)


@pytest.mark.parametrize(("kind", "layer_norm"), [("pb", True), ("pbmm", True), ("pbmm", False), ("tflite", False)])
def test_published_model_is_known_by_content_and_brings_its_settings(tmp_path, kind, layer_norm):
    variables = random_variables(layer_norm=layer_norm)
    (tmp_path / "download").write_bytes(WRITERS[kind](variables, DESCRIBED, 2.3))
    assert holds_foreign(tmp_path) and holds_foreign(tmp_path / "download")
    spec, model = load(tmp_path)
    assert spec.alphabet == Alphabet(LABELS)
    assert (spec.features.audio_sample_rate, spec.features.window_samples, spec.features.hop_samples) == (8000, 200, 80)
    assert spec.model.relu_clip == 2.3
    np.testing.assert_allclose(logits_of(model, MFCCS), original_logits(variables, MFCCS, 2.3), atol=2e-4)


@pytest.mark.parametrize("kind", WRITERS)
def test_published_bytes_model_loads_in_bytes_mode(tmp_path, kind):
    described = metadata([bytes([byte]) for byte in range(1, 256)])
    (tmp_path / "model").write_bytes(WRITERS[kind](random_variables(classes=256), described))
    assert open_foreign(tmp_path / "model", "auto").alphabet == BYTES


@pytest.mark.parametrize("folder", ["", "/home/user/ckpt/", "C:\\\\Users\\\\me\\\\", "../elsewhere/"])
def test_index_files_decide_whichever_computer_wrote_them(run, folder):
    point_at(run / "best_dev_checkpoint", f"{folder}best_dev-9")
    point_at(run / "checkpoint", f"{folder}train-90")
    assert [chosen(run, which) for which in ("auto", "best", "last")] == ["best_dev-9", "best_dev-9", "train-90"]
    assert chosen(run / "checkpoint") == "train-90"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_file_edited_on_windows_still_decides(run, encoding):
    (run / "best_dev_checkpoint").write_text('model_checkpoint_path: "best_dev-9"\n', encoding, newline="\r\n")
    assert chosen(run) == "best_dev-9"


def test_without_index_files_the_step_decides_and_is_announced(run, capsys):
    (run / "._best_dev-999.index").write_bytes(b"left by macOS")
    assert [chosen(run, which) for which in ("auto", "last")] == ["best_dev-20", "train-100"]
    assert "Going by step: train-100" in capsys.readouterr().err


def test_index_file_naming_an_absent_checkpoint_is_a_warning(run, capsys):
    point_at(run / "best_dev_checkpoint", "best_dev-77")
    assert chosen(run) == "best_dev-20"
    assert "names best_dev-77, which is not there" in capsys.readouterr().err


def test_best_is_never_replaced_by_last_when_asked_for(tmp_path):
    write_checkpoint(tmp_path / "train-3", random_variables())
    assert chosen(tmp_path) == "train-3"
    with pytest.raises(UserError, match="no best_dev checkpoint, only train-3"):
        open_foreign(tmp_path, "best")


@pytest.mark.parametrize("ending", ["", ".index", ".meta", ".data-00000-of-00001"])
def test_a_checkpoint_can_be_named_by_its_prefix_or_any_of_its_files(run, ending):
    (run / "train-90.meta").write_bytes(b"never read")
    assert holds_foreign(run / f"train-90{ending}")
    assert chosen(run / f"train-90{ending}") == "train-90"


def test_folder_name_may_hold_brackets(run):
    assert chosen(run.rename(run.with_name("модель [old]*"))) == "best_dev-20"


def test_finding_models_does_not_load_tensorflow(run):
    program = (
        "import pathlib, sys, deepspeech_tf.export.plan;"
        "from deepspeech_tf.checkpoints.original.foreign import holds_foreign;"
        "print(holds_foreign(pathlib.Path(sys.argv[1])), 'tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, run], cwd=ROOT).split() == [b"True", b"False"]


@pytest.mark.parametrize(
    ("flags", "rate", "notice"),
    [
        ("--n_hidden=8\r\n--nolayer_norm\r\n--audio_sample_rate=8000\r\n--train_files=a.csv\r\n", 8000, ""),
        (json.dumps({"n_hidden": 8, "audio_sample_rate": 8000, "train_files": ["a.csv"]}), 8000, ""),
        ("--n_hidden=2048\n--audio_sample_rate=8000\n", None, "another shape"),
        ("--layer_norm\n--audio_sample_rate=8000\n", None, "another shape"),
        (json.dumps({"audio_sample_rate": 8000, "train_files": []}), None, "not written by a training run"),
        ('{"audio_sample_rate": 80', None, "cannot be used"),
        ("--audio_sample_rate=fast\n", None, "must be a number"),
    ],
)
def test_flags_txt_counts_only_if_it_describes_this_training(run, capsys, flags, rate, notice):
    (run / "flags.txt").write_bytes(flags.encode())
    assert open_foreign(run / "train-90", "auto").settings.get("audio_sample_rate") == rate
    said = capsys.readouterr().err
    assert notice in said and bool(said) == bool(notice)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("en.scorer", b"mmap lm http://kheafield.com/code format version 5\n", "goes to --scorer_path"),
        ("release", gzip.compress(b"files"), r"Unpack it \(tar xf"),
        ("release", b"PK\x03\x04files", r"Unpack it \(unzip"),
        ("model.tflite", b"<!DOCTYPE html><html>", "web page"),
        ("model.pbmm", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.pb", b"", "is empty"),
        ("train.csv", b"wav_filename,transcript\n", "is not a model. Name a checkpoint folder"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_model_is_called_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_foreign(tmp_path / name, "auto")


def test_a_folder_with_no_model_is_none_unless_it_shows_what_was_meant(tmp_path, run):
    other = tmp_path / "other"
    assert open_foreign(other, "auto") is None
    other.mkdir()
    (other / "notes.index").write_text("not TensorFlow's")
    assert open_foreign(other, "auto") is None and not holds_foreign(other)
    (other / "deepspeech-0.9.3-checkpoint.tar.gz").write_bytes(gzip.compress(b"files"))
    with pytest.raises(UserError, match="Unpack it"):
        open_foreign(other, "auto")
    point_at(other / "checkpoint", "train-1")
    with pytest.raises(UserError, match="points at a checkpoint"):
        open_foreign(other, "auto")
    with pytest.raises(UserError, match=f"Name that one: {run}"):
        open_foreign(tmp_path, "auto")


def test_several_published_models_in_a_folder_are_not_guessed_between(tmp_path):
    for kind in ("tflite", "pbmm"):
        (tmp_path / f"models.{kind}").write_bytes(WRITERS[kind](random_variables(), DESCRIBED))
    with pytest.raises(UserError, match=r"several models.*such as .*models\.pbmm"):
        open_foreign(tmp_path, "auto")


@pytest.mark.parametrize("part", ["index", "data-00000-of-00001"])
def test_checkpoint_with_a_short_or_missing_file_is_refused(run, part):
    file = run / f"best_dev-20.{part}"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 3])
    with pytest.raises(UserError, match="best_dev-20 is cut short"):
        open_foreign(run, "auto")
    file.unlink()
    with pytest.raises(UserError, match=f"{file.name} is missing"):
        open_foreign(run, "auto")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{CELL}/kernel": None}, "lacks lstm/kernel"),
        ({"layer_1/weights": np.ones((80, 8), np.float32)}, r"layer_1/kernel is \[80, 8\], not \[494, 8\]"),
        ({"layer_2/LayerNorm/gamma": np.ones(8, np.float32)}, "lacks layer_1/gamma"),
        ({"layer_3/bias": np.full(8, np.nan, np.float32)}, "diverged"),
        ({"lstm_fused_cell/kernel": np.ones(1, np.float32)}, "before 0.7"),
    ],
)
def test_checkpoint_of_another_network_is_refused(tmp_path, change, message):
    variables = {name: value for name, value in (random_variables() | change).items() if value is not None}
    with pytest.raises(UserError, match=message):
        open_foreign(write_checkpoint(tmp_path / "train-1", variables), "auto")


@pytest.mark.parametrize("kind", WRITERS)
def test_published_model_that_would_give_nonsense_is_refused(tmp_path, kind):
    for described, message in (
        (DESCRIBED | {"metadata_version": 5}, "before 0.7"),
        (metadata([b"a"]), "5 outputs but 1"),
    ):
        (tmp_path / "model").write_bytes(WRITERS[kind](random_variables(), described))
        with pytest.raises(UserError, match=message):
            open_foreign(tmp_path, "auto")


def test_tflite_with_another_activation_is_refused(tmp_path):
    (tmp_path / "model").write_bytes(original_tflite(random_variables(), DESCRIBED, activation="ELU"))
    with pytest.raises(UserError, match="it uses ELU"):
        open_foreign(tmp_path, "auto")


@pytest.fixture(scope="module", params=WRITERS)
def tiny_file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("damaged") / f"model.{request.param}"
    return path, WRITERS[request.param](random_variables(width=1), DESCRIBED)


@settings(max_examples=40)
@given(share=st.floats(0, 0.99))
def test_a_truncated_model_is_always_refused(tiny_file, share):
    path, content = tiny_file
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(UserError, match=path.name):
        open_foreign(path, "auto")


@settings(suppress_health_check=[HealthCheck.too_slow])
@given(changes=st.dictionaries(st.integers(0, 2**20), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_model_never_gives_a_traceback(tiny_file, changes):
    path, content = tiny_file
    damaged = bytearray(content)
    for place, byte in changes.items():
        damaged[place % len(damaged)] = byte
    path.write_bytes(damaged)
    with contextlib.suppress(UserError):
        assert open_foreign(path, "auto").num_classes == 5


@given(st.lists(st.text(min_size=1, max_size=2), min_size=1, max_size=20))
def test_any_alphabet_survives_packing_and_a_cut_one_is_noticed(labels):
    packed = pack_alphabet(Alphabet(tuple(labels)))
    assert unpack_alphabet(packed, "").labels == tuple(labels)
    with pytest.raises(ValueError, match="incomplete"):
        unpack_alphabet(packed[:-1], "")


@needs_shared
@pytest.mark.parametrize(
    ("source", "golden"),
    [
        ("checkpoint_plain", "plain"),
        ("checkpoint_cudnn_form", "plain"),
        ("checkpoint_layer_norm", "layer_norm"),
        ("output_graph.pb", "plain"),
        ("output_graph.pbmm", "plain"),
    ],
)
def test_deepspeechs_own_files_give_its_logits_losses_and_transcripts(tmp_path, source, golden):
    path = ORIGINAL / source
    if source.endswith(".pbmm"):
        path = tmp_path / source
        path.write_bytes(memory_mapped(tf.compat.v1.GraphDef.FromString((ORIGINAL / source[:-2]).read_bytes())))
    spec, model = load(path)
    assert spec.alphabet == ENGLISH
    model = tf.function(model, reduce_retracing=True)
    expected_logits = np.load(ORIGINAL / "golden" / f"{golden}.npz")
    for name, clip in json.loads((ORIGINAL / "golden" / f"{golden}.json").read_text())["clips"].items():
        logits = logits_of(model, spec.features.extractor(reading.read_audio(ORIGINAL / clip["wav"], 16000).samples))
        assert GreedyDecoder(ENGLISH).decode(logits) == clip["greedy"], name
        np.testing.assert_allclose(logits, expected_logits[f"{name}.logits"], rtol=0, atol=2e-4)
        labels = ENGLISH.encode(clip["transcript"])
        sparse = tf.RaggedTensor.from_row_lengths(labels, [len(labels)]).to_sparse()
        loss = tf.nn.ctc_loss(sparse, logits[:, None], None, [len(logits)], blank_index=-1)
        assert float(loss[0]) == pytest.approx(clip["ctc_loss"], abs=1e-3)


@needs_shared
def test_deepspeechs_own_tflite_gives_its_clients_transcripts():
    spec, model = load(ORIGINAL / "output_graph.tflite")
    decoder = build_decoder(DecodingOptions(beam_width=500), spec.alphabet)
    for name, clip in json.loads((ORIGINAL / "golden" / "native_client_tflite.json").read_text()).items():
        samples = reading.read_audio(ORIGINAL / "wav" / f"{name}.wav", 16000).samples
        assert decoder.decode(logits_of(model, spec.features.extractor(samples))) == clip["beam"], name


def test_no_operation_of_a_graph_is_run(tmp_path):
    graph = frozen_graph(random_variables(), DESCRIBED)
    with tf.Graph().as_default() as trap:
        tf.io.write_file(str(tmp_path / "ran"), "ran", name="trap")
    graph.node.extend(trap.as_graph_def().node)
    for node in graph.node:
        if node.name == "logits" or node.name.startswith(("layer_", "metadata_")):
            node.input.append("^trap")
    (tmp_path / "model.pb").write_bytes(graph.SerializeToString())
    assert open_foreign(tmp_path / "model.pb", "auto").num_classes == 5
    assert not (tmp_path / "ran").exists()


def test_weights_that_are_not_floats_are_refused(tmp_path):
    variables = {**random_variables(), "layer_6/bias": np.arange(5)}
    (tmp_path / "model.pb").write_bytes(WRITERS["pb"](variables, DESCRIBED))
    for path in (tmp_path / "model.pb", write_checkpoint(tmp_path / "run" / "train-1", variables)):
        with pytest.raises(UserError, match="layer_6/bias holds int64, not floats"):
            open_foreign(path, "auto")


@settings(max_examples=40)
@given(place=st.integers(0, 2**20), byte=st.integers(0, 255))
def test_a_damaged_checkpoint_index_never_gives_a_traceback(tmp_path_factory, place, byte):
    prefix = write_checkpoint(tmp_path_factory.getbasetemp() / "fuzz" / "train-1", random_variables(width=1))
    index = bytearray(prefix.with_suffix(".index").read_bytes())
    index[place % len(index)] = byte
    prefix.with_suffix(".index").write_bytes(index)
    with contextlib.suppress(UserError):
        assert open_foreign(prefix, "auto").num_classes == 5
