"""Getting a published model: downloads from a hub of our own on loopback, and files that are cut, odd or hostile."""

import hashlib
import json
import os
import pickle
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.checkpoints.pretrained.source import open_pretrained
from deepspeech_tf.checkpoints.pretrained.tensors import open_tensors
from deepspeech_tf.errors import UserError

ENCODERS = Path(__file__).with_name("encoders")
COMMIT = "0123456789" * 4


class Hub(BaseHTTPRequestHandler):
    """Serves tests/encoders/NAME as the repository us/NAME."""

    def answer(self, with_body):
        parts = self.path.partition("?")[0].strip("/").split("/")
        folder = ENCODERS / (parts[3] if parts[0] == "api" else parts[1])
        headers, status = {"X-Repo-Commit": COMMIT}, 200
        if not folder.is_dir():
            body, status, headers = b"", 404, {"X-Error-Code": "RepoNotFound"}
        elif parts[0] == "api":
            listed = [{"rfilename": path.name, "size": path.stat().st_size} for path in folder.iterdir()]
            body = json.dumps({"id": f"us/{folder.name}", "sha": COMMIT, "siblings": listed}).encode()
        else:
            body = (folder / parts[-1]).read_bytes()
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        is_weights = with_body and parts[-1].endswith("safetensors")
        if is_weights:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            self.server.starts.append(start)
            body, status = self.server.spoil(body[start:]), 206
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if with_body:
            self.wfile.write(body[: self.server.breaks_after] if is_weights else body)

    def do_GET(self):
        self.answer(with_body=True)

    def do_HEAD(self):
        self.answer(with_body=False)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.starts, server.breaks_after, server.spoil = [], None, bytes
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("deepspeech_tf.checkpoints.pretrained.hub._CHUNK_BYTES", 1000)
    yield server
    server.shutdown()
    server.server_close()


def test_a_broken_download_goes_on_where_it_stopped_and_then_needs_no_network(hub):
    hub.breaks_after = 20_000
    with pytest.raises(UserError, match="goes on where it stopped"):
        open_pretrained("hf://us/w2v-bert")
    hub.breaks_after = None
    base = open_pretrained("hf://us/w2v-bert").base
    assert hub.starts == [0, 20_000]
    assert (base.name, base.revision) == ("hf://us/w2v-bert", COMMIT)
    assert base.sha256 == hashlib.sha256((ENCODERS / "w2v-bert/model.safetensors").read_bytes()).hexdigest()
    hub.shutdown()
    hub.server_close()
    assert open_pretrained("hf://us/w2v-bert").base == open_pretrained(f"hf://us/w2v-bert@{COMMIT}").base == base
    with pytest.raises(UserError, match=r"cannot be downloaded.*These need no download: hf://us/w2v-bert\.$"):
        open_pretrained("hf://us/hubert")


def test_shards_and_adapters_are_downloaded(hub):
    assert set(open_pretrained("hf://us/hubert").weights) == set(open_pretrained(ENCODERS / "hubert").weights)
    assert open_pretrained("hf://us/mms").base.licence == "cc-by-nc-4.0"
    assert "д" in open_pretrained("hf://us/mms", "rus").alphabet.labels
    with pytest.raises(UserError, match=r"has no adapter\.xyz\.safetensors"):
        open_pretrained("hf://us/mms", "xyz")


def test_a_download_that_arrives_damaged_is_not_kept(hub):
    hub.spoil = lambda body: body[:-1] + bytes([body[-1] ^ 1])
    with pytest.raises(UserError, match="arrived damaged"):
        open_pretrained("hf://us/w2v-bert")
    hub.spoil = bytes
    assert open_pretrained("hf://us/w2v-bert").base.revision == COMMIT and hub.starts == [0, 0]


@pytest.mark.parametrize(("address", "cause"), [("hf://us/nothing", "does not exist"), ("hf://whisper", "OWNER/NAME")])
def test_a_wrong_name_is_explained(hub, address, cause):
    with pytest.raises(UserError, match=cause):
        open_pretrained(address)


def edited(name, **changes):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return edit


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-200])


@pytest.mark.parametrize(
    ("model", "spoil", "cause"),
    [
        ("w2v-bert", edited("config.json", model_type="wavlm"), 'architecture "wavlm" is not a speech encoder'),
        ("w2v-bert", edited("config.json", position_embeddings_type="rotary"), "only 'relative_key' is supported"),
        ("w2v-bert", edited("preprocessor_config.json", sampling_rate=8000), "sampling_rate is 8000"),
        ("w2v-bert", cut("model.safetensors"), r"model\.safetensors is cut short"),
        ("w2v-bert", cut("config.json"), r"config\.json is cut short"),
        ("w2v-bert", lambda folder: (folder / "config.json").unlink(), r"config\.json is missing"),
        ("w2v-bert", lambda folder: (folder / "model.safetensors").unlink(), "has neither"),
        ("w2v-bert", lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.x"), "Git LFS"),
        ("hubert", lambda folder: next(folder.glob("model-00002*")).unlink(), "model-00002.* is missing"),
        ("xls-r", cut("pytorch_model.bin"), "cut short"),
        ("wav2vec2-ctc", cut("pytorch_model.bin"), "cut short"),
        ("wav2vec2-ctc", lambda folder: (folder / "vocab.json").unlink(), r"vocab\.json is missing"),
        ("wav2vec2-ctc", edited("vocab.json", Z=99), "does not fit the model's 32 outputs"),
        ("mms", lambda folder: (folder / "tokenizer_config.json").unlink(), "--source_language: eng, rus"),
    ],
)
def test_an_unknown_architecture_or_a_missing_or_cut_file_is_named(tmp_path, model, spoil, cause):
    spoil(folder := Path(shutil.copytree(ENCODERS / model, tmp_path / model)))
    with pytest.raises(UserError, match=cause):
        open_pretrained(folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_in_a_bin_file_is_run(tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    path = tmp_path / "pytorch_model.bin"
    path.write_bytes(pickle.dumps({"weight": Trap()}))
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", pickle.dumps({"weight": Trap()}))
    with pytest.raises(UserError, match=r"asks to run \w+\.mkdir, which is refused"):
        open_tensors(path)
    assert not (tmp_path / "sprung").exists()


@given(st.sampled_from(["xls-r", "wav2vec2-ctc"]), st.integers(0, 16_000), st.integers(1, 255))
def test_a_garbled_bin_file_is_read_or_refused(tmp_path_factory, model, place, flip):
    data = bytearray((ENCODERS / model / "pytorch_model.bin").read_bytes())
    data[place] ^= flip
    (path := tmp_path_factory.getbasetemp() / "garbled.bin").write_bytes(data)
    try:
        for tensor in list(open_tensors(path).values())[::9]:
            assert np.shape(tensor.read()) == tensor.shape
    except UserError as error:
        assert str(path) in str(error)
