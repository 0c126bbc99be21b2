"""Exports compute what the checkpoint does, suit the old clients, and harm nothing in their folder."""

import dataclasses
import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import yaml
from ai_edge_litert import schema_py_generated as schema

from deepspeech_tf import console
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.original.foreign import open_foreign
from deepspeech_tf.checkpoints.original.layout import from_original, swap_gates
from deepspeech_tf.checkpoints.sources import spec_of
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet, read_alphabet
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.errors import UserError
from deepspeech_tf.export import verify, write
from deepspeech_tf.export.plan import check_export
from deepspeech_tf.export.tflite import build_tflite, quantize
from deepspeech_tf.export.tflite_clip import build_clip_tflite
from deepspeech_tf.export.write import export_model
from deepspeech_tf.models.build import build_model, named_weights
from helpers import DATA, ORIGINAL, needs_shared
from original_models import original_logits, random_variables, write_checkpoint

FRENCH = Alphabet(tuple(" abé#œ"))
PLAIN = ModelSpec(ModelOptions(n_hidden=16), FeatureOptions(), FRENCH)
UNUSUAL = ModelSpec(ModelOptions(n_hidden=16, layer_norm=True, relu_clip=2.3), FeatureOptions(8000, 25, 10), BYTES)


@pytest.fixture(autouse=True)
def _notices_on_stderr():
    console.configure(log_level=1)


def variables_of(spec, seed=0):
    return random_variables(spec.model.n_hidden, spec.alphabet.num_classes, spec.model.layer_norm, seed)


def export(folder, spec=PLAIN, seed=0, scorer_path="", **options):
    """The .tflite and the card, unless more is asked for."""
    options = ExportOptions(str(folder), **{"export_onnx": False, "export_savedmodel": False, **options})
    return export_model(spec, from_original(variables_of(spec, seed)), options, scorer_path)


def speech(spec):
    return read_manifest(str(DATA / "en" / "test.csv"))[0].read(spec.features.audio_sample_rate).samples


def expected_logits(spec, samples):
    return original_logits(variables_of(spec), spec.features.extractor(samples), spec.model.relu_clip)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("spec", "n_steps"), [(PLAIN, 16), (PLAIN, 1), (UNUSUAL, 5)])
@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 0.04)])
def test_tflite_streams_the_checkpoints_probabilities(tmp_path, spec, n_steps, int8, tolerance):
    path = export(tmp_path, spec, export_quantize=int8, n_steps=n_steps)[0]
    samples = speech(spec)
    mfccs, probabilities = verify.run_tflite(path, samples, spec)
    np.testing.assert_allclose(mfccs, spec.features.extractor(samples)[::n_steps], atol=1e-3)
    expected = tf.nn.softmax(expected_logits(spec, samples)).numpy()
    assert np.abs(probabilities - expected).sum(axis=1).mean() / 2 < tolerance


@pytest.mark.parametrize("spec", [PLAIN, UNUSUAL])
@pytest.mark.parametrize("int8", [False, True])
def test_our_tflite_can_be_loaded_again(tmp_path, spec, int8):
    export(tmp_path, spec, export_quantize=int8)
    model = open_foreign(tmp_path, "auto")
    assert spec_of(model, Config.of(), model.alphabet) == spec
    for name, value in from_original(variables_of(spec)).items():
        half_a_step = np.abs(value).max(axis=0) / 253 if int8 and value.ndim == 2 else 0
        assert (np.abs(model.weights[name] - value) <= half_a_step).all(), name


def test_a_large_weight_does_not_blunt_the_other_outputs():
    rounded, scales = quantize(np.array([[500, 0.01, 0], [1, -0.02, 0]], np.float32), axis=1)
    np.testing.assert_allclose((rounded * scales)[:, 1:], [[0.01, 0], [-0.02, 0]], atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
def test_tflite_keeps_the_contract_of_the_old_clients(tmp_path):
    path = export(tmp_path, UNUSUAL, export_beam_width=77, export_language="no")[0]
    interpreter = tf.lite.Interpreter(model_content=path.read_bytes())
    interpreter.allocate_tensors()
    assert {each["name"]: list(each["shape"]) for each in interpreter.get_input_details()} == {
        "input_samples": [200],
        "input_node": [1, 16, 19, 26],
        "previous_state_c": [1, 16],
        "previous_state_h": [1, 16],
    }
    interpreter.invoke()
    outputs = {each["name"]: interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()}
    shapes = {name: outputs.pop(name).shape for name in ("mfccs", "logits", "new_state_c", "new_state_h")}
    assert list(shapes.values()) == [(1, 26), (16, 256), (1, 16), (1, 16)]
    assert outputs.pop("metadata_alphabet")[0].startswith(b"\xff\x00\x00\x00\x01\x00\x01\x01\x00\x01\x00\x02")
    assert {name.removeprefix("metadata_"): value.tolist() for name, value in outputs.items()} == {
        "version": [6],
        "sample_rate": [8000],
        "feature_win_len": [25],
        "feature_win_step": [10],
        "beam_width": [77],
        "language": [b"no"],
    }

    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    newest = {schema.BuiltinOperator.FULLY_CONNECTED: 3, schema.BuiltinOperator.DEQUANTIZE: 2}
    for code in model.operatorCodes:
        assert code.version <= newest.get(code.builtinCode, 1)
        assert code.deprecatedBuiltinCode == code.builtinCode
    assert {code.customCode for code in model.operatorCodes} == {None, b"AudioSpectrogram", b"Mfcc"}
    graph = model.subgraphs[0]
    sources = {graph.tensors[each.outputs[0]].name: each.inputs for each in graph.operators}
    for name in outputs:
        assert all(graph.tensors[index].buffer for index in sources[name.encode()]), "fed by constants only"


@pytest.fixture(scope="module", params=[PLAIN, UNUSUAL], ids=["plain", "unusual"])
def saved(request, tmp_path_factory):
    """Exported as if beside a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        devices = [tf.config.LogicalDevice(f"/device:{kind}:0", kind) for kind in ("CPU", "GPU")]
        listed = lambda kind=None: [each for each in devices if kind in (None, each.device_type)]  # noqa: E731
        patch.setattr(tf.config, "list_logical_devices", listed)
        folder = export(tmp_path_factory.mktemp("saved"), request.param, export_savedmodel=True)[1]
    return request.param, folder, tf.saved_model.load(str(folder))


def test_saved_model_goes_from_samples_to_logits_and_text(saved):
    spec, _, model = saved
    samples = speech(spec)
    result = model.signatures["serving_default"](samples=tf.constant(samples))
    expected = expected_logits(spec, samples)
    np.testing.assert_allclose(result["logits"], expected, atol=1e-3)
    assert result["text"].numpy().decode() == GreedyDecoder(spec.alphabet).decode(expected) != ""


def test_padding_does_not_change_a_clips_result_in_the_saved_model(saved):
    spec, _, model = saved
    samples = speech(spec)
    lengths = [len(samples), len(samples) // 2, 10]
    batch = model.batch(np.tile(samples, (3, 1)), lengths)
    for row, length in enumerate(lengths):
        alone = model.transcribe(samples[:length])
        assert batch["frames"][row] == len(alone["logits"]) == spec.features.extractor.count_frames(length)
        np.testing.assert_allclose(batch["logits"][row, : batch["frames"][row]], alone["logits"], atol=1e-4)
        assert batch["text"][row] == alone["text"]


def test_saved_model_carries_its_alphabet_and_no_gpu_op(saved):
    spec, folder, model = saved
    described = model.signatures["metadata"]()
    assert described["sample_rate"] == spec.features.audio_sample_rate
    assert b"".join(described["alphabet"].numpy()[:4]).decode() == spec.alphabet.decode(range(4))
    if not spec.alphabet.bytes_mode:
        assert read_alphabet(folder / "assets.extra" / "alphabet.txt") == spec.alphabet
    operations = verify.operations_in(folder)
    assert {"MatMul"} <= operations and not [name for name in operations if "cudnn" in name.lower()]
    with pytest.raises(UserError, match="is a SavedModel"):
        open_foreign(folder, "auto")


def test_exporting_again_replaces_our_files_and_keeps_all_others(tmp_path):
    tflite, folder, card = export(tmp_path, export_savedmodel=True)
    mine = [tmp_path / "en.scorer", folder / "assets.extra" / "tf_serving_warmup_requests"]
    for path in mine:
        path.write_text("mine")
    (tmp_path / ".output_graph.export.partial" / "saved_model").mkdir(parents=True)
    before = contents(tmp_path)
    export(tmp_path, seed=1, export_savedmodel=True, remove_export=True, export_license="CC0-1.0")
    after = contents(tmp_path)
    changed = {tmp_path / name for name in before if before[name] != after[name]}
    assert before.keys() == after.keys() and len(list(tmp_path.glob("[!.]*"))) == 4
    assert changed >= {tflite, card, folder / "variables" / "variables.index"} and changed.isdisjoint(mine)


@pytest.mark.parametrize("int8", [False, True])
def test_a_wrong_tflite_is_caught_and_the_earlier_export_stays(tmp_path, monkeypatch, int8):
    def with_gates_mixed_up(spec, weights, options):
        wrong = {name: swap_gates(value) if name.startswith("lstm") else value for name, value in weights.items()}
        return build_tflite(spec, wrong, options)

    export(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(write, "build_tflite", with_gates_mixed_up)
    with pytest.raises(UserError, match="failed its check: its outputs differ"):
        export(tmp_path, seed=1, export_quantize=int8)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("int8", [False, True])
def test_a_wrong_whole_clip_tflite_is_caught_and_a_right_one_is_no_source(tmp_path, monkeypatch, int8):
    spec = ModelSpec(ModelOptions(n_hidden=16), FeatureOptions(8000, 10, 20, "spectrogram", 64, "band"), BYTES)
    weights = {name: weight.numpy() for name, weight in named_weights(build_model(spec)).items()}
    options = ExportOptions(str(tmp_path), export_onnx=False, export_savedmodel=False, export_quantize=int8)
    export_model(spec, weights, options)
    with pytest.raises(UserError, match="Name the checkpoint folder that it came from"):
        open_foreign(tmp_path, "auto")
    unnormalized = dataclasses.replace(spec, features=dataclasses.replace(spec.features, feature_normalization="none"))
    monkeypatch.setattr(
        write, "build_clip_tflite", lambda network, _, *rest: build_clip_tflite(network, unnormalized, *rest)
    )
    with pytest.raises(UserError, match="failed its check: its outputs differ"):
        export_model(spec, weights, options)


def test_someone_elses_model_is_overwritten_only_on_request(tmp_path):
    (tmp_path / "output_graph.tflite").write_bytes(b"exported by DeepSpeech")
    with pytest.raises(UserError, match="--remove_export"):
        export(tmp_path)
    export(tmp_path, remove_export=True)
    assert open_foreign(tmp_path, "auto").alphabet == FRENCH
    (tmp_path / "output_graph_saved_model").mkdir()
    with pytest.raises(UserError, match="did not write it"):
        export(tmp_path, export_savedmodel=True, remove_export=True)


def test_card_keeps_any_text_as_text_and_an_edited_card_is_kept(tmp_path, capsys):
    typed = {"language": "no", "model_version": "1.10", "contact_info": "@me: #1\n---", "author_id": "Zoë"}
    card = export(tmp_path, **{f"export_{name}": value for name, value in typed.items()})[-1]
    assert card.name == "Zoë_model_1.10.md"
    keys = next(yaml.safe_load_all(card.read_text()))
    assert [keys[name.removesuffix("_id")] for name in typed] == list(typed.values())
    edited = card.read_text().replace("scorer_url: ''", "scorer_url: https://example.org/a.scorer")
    card.write_text(edited)
    assert card not in export(tmp_path, export_author_id="Zoë", export_model_version="1.10")
    assert card.read_text() == edited and "was edited" in capsys.readouterr().err


def test_zip_holds_the_model_the_card_and_the_scorer_and_nothing_else(tmp_path, capsys):
    scorer = tmp_path / "fr.scorer"
    scorer.write_bytes(b"mmap lm and so on")
    for seed in (0, 1):
        tflite = export(f"{tmp_path}/fr.v1/", seed=seed, export_zip=True, scorer_path=str(scorer))[0]
        (tflite.parent / "private.txt").write_text("mine")
    with zipfile.ZipFile(tmp_path / "fr.v1.zip") as archive:
        assert archive.namelist() == ["output_graph.tflite", "author_model_0.0.1.md", "fr.scorer"]
        assert archive.read("output_graph.tflite") == tflite.read_bytes()
    export(tflite.parent)
    assert "fr.v1.zip is from an earlier export" in capsys.readouterr().err
    scorer.write_text("\\data\\\n")
    with pytest.raises(UserError, match="build_scorer"):
        export(tflite.parent, export_zip=True, scorer_path=str(scorer))


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"export_dir": "file"}, {}, "must name a folder"),
        ({"export_dir": "file/below"}, {}, "cannot be made"),
        ({"export_dir": "gs://bucket/model"}, {}, "not a local folder"),
        ({"export_file_name": "../model"}, {}, "--export_file_name"),
        ({"export_model_name": "a/b"}, {}, "--export_model_name"),
        ({"export_author_id": "x" * 300}, {}, "too long"),
        ({"export_onnx": False, "export_tflite": False, "export_savedmodel": False}, {}, "nothing to export"),
        ({"export_tflite": False, "export_zip": True}, {}, "--export_zip"),
        ({"export_quantize": False}, {"model": ModelOptions(n_hidden=8192)}, "format ends at 2"),
        ({}, {"model": ModelOptions("jasper", blocks=1, channels=8192)}, "ends at 2. Use a lower --channels"),
        ({}, {"features": FeatureOptions(16000, 10, 20)}, "--feature_win_step"),
        ({}, {"features": FeatureOptions(16000, 500, 20, "logmel")}, "Lower --feature_win_len"),
        ({}, {"alphabet": Alphabet(tuple(map(str, range(70000))))}, "65,535 labels"),
    ],
)
@pytest.mark.slow
def test_an_export_that_cannot_work_is_refused_beforehand(tmp_path, monkeypatch, options, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message):
        check_export(ExportOptions(**{"export_dir": "out", **options}), dataclasses.replace(PLAIN, **change))
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_disk_too_full_for_the_export_is_noticed_beforehand(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=200_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="takes 283 MB"):
        check_export(ExportOptions(str(tmp_path)), ModelSpec(ModelOptions(), FeatureOptions(), ENGLISH))


def test_command_needs_only_the_two_folders_and_prints_what_it_wrote(tmp_path, cli):
    write_checkpoint(tmp_path / "run" / "train-1", variables_of(PLAIN))
    (tmp_path / "run" / "alphabet.txt").write_text(FRENCH.to_text())
    out = tmp_path / "out"
    result = cli("export", "--checkpoint_dir", tmp_path / "run", "--export_dir", out, "--drop_source_layers", 1)
    assert result.code == 0, result.err
    assert sorted(result.out.splitlines()) == sorted(map(str, out.glob("[!.]*")))
    exported = open_foreign(out, "auto")
    assert exported.alphabet == FRENCH and "int8" in exported.description
    assert (exported.weights["layer_6/bias"] == variables_of(PLAIN)["layer_6/bias"]).all()

    before = contents(out)
    for source in (out, out / "output_graph.tflite"):
        result = cli("export", "--checkpoint_dir", source, "--export_dir", out)
        assert result.code == 2 and "the model that it starts from" in result.err
    assert contents(out) == before
    assert "--export_dir" in cli("export", "--checkpoint_dir", tmp_path / "run").err


def test_a_bytes_model_does_not_inherit_the_alphabet_of_the_saved_model_it_replaces(tmp_path):
    folder = export(tmp_path, export_savedmodel=True, export_tflite=False)[0]
    alphabet, notes = folder / "assets.extra" / "alphabet.txt", folder / "assets.extra" / "notes.txt"
    assert alphabet.exists()
    notes.write_text("mine")
    export(tmp_path, UNUSUAL, export_savedmodel=True, export_tflite=False)
    assert not alphabet.exists() and notes.read_text() == "mine"


@pytest.mark.slow
def test_saved_model_loads_without_this_package_or_a_warning(tmp_path):
    folder = export(tmp_path, export_savedmodel=True, export_tflite=False)[0]
    program = (
        "import sys, tensorflow as tf; model = tf.saved_model.load(sys.argv[1]);"
        "print(model.transcribe(tf.ones(832))['logits'].shape)"
    )
    done = subprocess.run([sys.executable, "-I", "-c", program, folder], capture_output=True, text=True)
    assert done.stdout.strip() == "(2, 7)" and "gradient" not in done.stderr


@needs_shared
@pytest.mark.parametrize("golden", ["plain", "layer_norm"])
def test_float_tflite_of_deepspeechs_checkpoint_gives_its_transcripts(tmp_path, golden):
    model = open_foreign(ORIGINAL / f"checkpoint_{golden}", "auto")
    spec = ModelSpec(ModelOptions(**model.settings), FeatureOptions(), ENGLISH)
    options = ExportOptions(str(tmp_path), export_onnx=False, export_savedmodel=False, export_quantize=False)
    path = export_model(spec, model.weights, options)[0]
    for clip in json.loads((ORIGINAL / "golden" / f"{golden}.json").read_text())["clips"].values():
        _, probabilities = verify.run_tflite(path, reading.read_audio(ORIGINAL / clip["wav"], 16000).samples, spec)
        assert GreedyDecoder(ENGLISH).decode(probabilities) == clip["greedy"]
