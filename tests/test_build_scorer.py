import gzip
import subprocess
import sys
import unicodedata

import pytest

from deepspeech_tf import console
from deepspeech_tf.data.alphabet import BYTES, Alphabet
from helpers import ORIGINAL, ROOT, needs_shared, run_script
from lm_helpers import (
    KENLM_FILES,
    SENTENCES,
    arpa_entries,
    backed_off,
    decoder_for,
    make_scorer,
    model_entries,
    random_sentences,
    searched,
    spoken,
    write_alphabet,
)

TEXT = "\n".join(SENTENCES) + "\n"


@pytest.fixture
def build(cli, tmp_path):
    """Runs the command on a file with this content. Returns its result, and the scorer's bytes or None."""

    def run(content, *flags):
        text, output = tmp_path / "corpus.txt", tmp_path / "out.scorer"
        text.write_bytes(content.encode() if isinstance(content, str) else content)
        output.unlink(missing_ok=True)
        alphabet = write_alphabet(tmp_path)
        result = cli("build_scorer", "--text", text, "--alphabet_config_path", alphabet, "--output", output, *flags)
        return result, output.read_bytes() if output.exists() else None

    return run


def test_four_sentences_make_a_scorer_that_decodes(tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT)
    flags = ("--text", "corpus.txt", "--alphabet_config_path", write_alphabet(tmp_path), "--output", "lm/a.scorer")
    result = run_script("build_scorer", *flags, "--default_alpha", 0.6, cwd=tmp_path)
    assert result.code == 0
    assert result.out.startswith("Wrote lm/a.scorer")
    decoder = decoder_for(tmp_path / "lm" / "a.scorer")
    assert decoder.decode(spoken("the quiet dig sat")) == "the quiet dog sat"
    assert "alpha 0.6" in decoder.description


def test_language_models_need_no_tensorflow():
    modules = "deepspeech_tf.decoding.lm.build, deepspeech_tf.decoding.beam, deepspeech_tf.cli.build_scorer"
    program = f"import sys, {modules}; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


@needs_shared
def test_probabilities_are_those_of_lmplz(tmp_path):
    sentences = (ORIGINAL / "lm" / "corpus.txt").read_text().splitlines()
    ours = model_entries(make_scorer(tmp_path, sentences, arpa_order=3)[1])
    theirs = arpa_entries(ORIGINAL / "lm" / "lm.arpa")
    assert ours.keys() == theirs.keys()
    for words, weights in theirs.items():
        assert ours[words] == pytest.approx(weights, abs=1e-5), words


@pytest.mark.parametrize(
    ("sentences", "options"),
    [
        (["yes"], {}),
        (["yes", "no"] * 50, {}),
        (SENTENCES, {}),
        (SENTENCES, {"prune_count": 5}),
        (["x a x"], {"top_k": 1}),
        (random_sentences(300), {"arpa_order": 4}),
        (random_sentences(300), {"prune_count": 1, "top_k": 20}),
    ],
)
def test_probabilities_sum_to_one_after_every_context(tmp_path, sentences, options):
    path, model = make_scorer(tmp_path, sentences, **options)
    entries = model_entries(model)
    for context in [(), *entries]:
        total = sum(10 ** backed_off(entries, (*context, word)) for word in model.words if word != "<s>")
        assert total == pytest.approx(1, abs=1e-5), context
    word = next(word for word in model.words if word[0] != "<")
    assert decoder_for(path).decode(spoken(word, margin=20)) == word


def test_pruning_drops_rare_words_and_sequences(tmp_path):
    entries = model_entries(make_scorer(tmp_path, ["a b c", "a b c", "c b a", "a b d"], prune_count=1, top_k=3)[1])
    assert {("a", "b", "c"), ("b", "a")} <= entries.keys()
    assert not {("c", "b", "a"), ("d",), ("b", "<unk>")} & entries.keys()


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-16"),
        "\n" + TEXT.replace(" ", "\u00a0\t").replace("\n", " \n\n"),
        "".join(f"<s> {sentence} </s>\n" for sentence in SENTENCES),
        gzip.compress(TEXT.encode()),
        "wav_filename,wav_filesize,transcript\n" + "".join(f"{n}.wav,1,{s}\n" for n, s in enumerate(SENTENCES)),
        "My clips\nTranscript;Wav Filename\n" + "".join(f"{s};{n}.wav\n" for n, s in enumerate(SENTENCES)),
        gzip.compress(TEXT.encode("utf-16")),
    ],
    ids=["windows", "old mac", "utf-16", "odd spaces", "markers", "gzip", "csv", "titled csv", "gzipped utf-16"],
)
def test_text_as_people_save_it_gives_the_same_scorer(build, content):
    result, scorer = build(content)
    assert result.code == 0
    assert scorer == build(TEXT)[1]


def test_capitals_and_punctuation_are_reported_or_normalised(build):
    written = "The cat sat on the mat.\nThe dog, sat\nA fox saw the quiet cat!\nit\u2019s a good dog\n"
    result, _ = build(written)
    assert result.code == 0
    assert "Warning" in result.err
    assert "7 of 19 words cannot be spelt" in result.err
    assert "--normalize_text" in result.err
    assert build(written, "--normalize_text")[1] == build(TEXT)[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "holds no text"),
        ("мама мыла раму", "3 of 3 words cannot be spelt"),
        ("café".encode("cp1252"), "not UTF-8"),
        (b"PK\3\4\0\0\0\0", "not plain text"),
        ("client_id\tpath\tsentence\n", "import_cv2"),
        ((KENLM_FILES / "model.arpa.gz").read_bytes(), "--arpa"),
    ],
    ids=["empty", "other language", "code page", "zip", "common voice", "arpa"],
)
def test_unusable_text_is_explained_and_nothing_is_written(build, content, message):
    result, scorer = build(content)
    assert (result.code, scorer) == (2, None)
    assert message in result.err


def test_the_text_is_never_overwritten(cli, tmp_path):
    text = tmp_path / "corpus.txt"
    text.write_text(TEXT)
    result = cli("build_scorer", "--text", text, "--output", text, "--bytes_output_mode")
    assert (result.code, text.read_text()) == (2, TEXT)
    assert "is not a scorer" in result.err


@pytest.mark.parametrize("missing", ["--text", "--output", "--alphabet_config_path"])
def test_a_missing_flag_is_named(cli, tmp_path, missing):
    flags = {"--text": "a.txt", "--output": tmp_path / "a.scorer", "--alphabet_config_path": "alphabet.txt"}
    result = cli("build_scorer", *(word for flag in flags.items() if flag[0] != missing for word in flag))
    assert result.code == 2
    assert missing in result.err


def test_a_packaged_arpa_file_decodes_as_the_file_itself(cli, tmp_path):
    arpa, output = KENLM_FILES / "model.arpa.gz", tmp_path / "a.scorer"
    flags = ("--arpa", arpa, "--alphabet_config_path", write_alphabet(tmp_path), "--output", output)
    result = cli("build_scorer", *flags, "--top_k", 5)
    assert result.code == 0
    assert "No effect with --arpa" in result.err
    logits = spoken(" ".join(random_sentences(3)), margin=5, noise=1.5)
    assert searched(decoder_for(output), logits) == searched(decoder_for(arpa, lm_alpha=0.5, lm_beta=1), logits)


def test_an_accent_may_be_a_label_of_its_own(tmp_path):
    alphabet = Alphabet(tuple(" acef\u0301"))
    decoder = decoder_for(make_scorer(tmp_path, ["café", unicodedata.normalize("NFD", "café")], alphabet)[0], alphabet)
    assert decoder.decode(spoken("cafe", alphabet)) == "café"
    assert decoder.unknown_words(["café cafe"]) == {"cafe": 1}


def test_bytes_mode_models_characters(tmp_path):
    _, model = make_scorer(tmp_path, ["да 日本"], BYTES)
    assert ("д", "а", " ", "日", "本") in model_entries(model)


def test_text_without_spaces_between_its_words_is_pointed_out(tmp_path, capsys):
    console.configure(log_level=2)
    alphabet = Alphabet(tuple(" 今天气很好我们去公园"))
    make_scorer(tmp_path, ["今天 天气 很 好", "我们 去 公园"], alphabet)
    assert not capsys.readouterr().err
    make_scorer(tmp_path, ["今天天气很好", "我们今天去公园"], alphabet)
    assert "no spaces between its words" in capsys.readouterr().err
