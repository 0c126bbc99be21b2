import bz2
import gzip
import json
import lzma
import subprocess
import sys
import textwrap
import unicodedata

import pytest
import xopen
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf import console
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.decoding.lm.sentences import TextFile
from deepspeech_tf.errors import UserError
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
WRITTEN = ["The cat sat on the mat.", '"The dog, sat?"', "A fox saw the quiet cat!", "It\u2019s a good dog\u2026"]


@pytest.fixture
def build(cli, tmp_path):
    """Runs the command on a file with this content. Returns its result, and the scorer's bytes or None."""

    def run(content, *flags, name="corpus.txt", alphabet=ENGLISH):
        text, output = tmp_path / name, tmp_path / "out.scorer"
        text.write_bytes(content.encode() if isinstance(content, str) else content)
        output.unlink(missing_ok=True)
        labels = write_alphabet(tmp_path, alphabet)
        result = cli("build_scorer", "--text", text, "--alphabet_config_path", labels, "--output", output, *flags)
        return result, output.read_bytes() if output.exists() else None

    return run


@pytest.mark.slow
def test_four_sentences_make_a_scorer_that_decodes(tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT)
    flags = ("--text", "corpus.txt", "--alphabet_config_path", write_alphabet(tmp_path), "--output", "lm/a.scorer")
    result = run_script("build_scorer", *flags, "--default_alpha", 0.6, cwd=tmp_path)
    assert result.code == 0
    assert result.out.startswith("Wrote lm/a.scorer")
    decoder = decoder_for(tmp_path / "lm" / "a.scorer")
    assert decoder.decode(spoken("the quiet dig sat") + spoken("the quiet dog sat", margin=11)) == "the quiet dog sat"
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


@pytest.mark.parametrize("suffix", ["bz2", "xz", "zst"])
def test_compressed_text_is_known_by_its_content(build, tmp_path, suffix):
    with xopen.xopen(tmp_path / f"packed.{suffix}", "wt", threads=0) as file:
        file.write(TEXT)
    assert build((tmp_path / f"packed.{suffix}").read_bytes())[1] == build(TEXT)[1]


def test_prose_gets_the_rules_that_the_alphabet_needs(build):
    result, scorer = build("\n".join(WRITTEN))
    assert scorer == build(TEXT)[1] == build("\n".join(WRITTEN), "--normalize_text")[1]
    assert "Normalised 4 sentences" in result.err and "Removed punctuation" in result.err
    assert "Warning" not in result.err
    assert "Normalised" not in build(TEXT)[0].err


@pytest.mark.parametrize("width", [24, 40, 72, 10**6])
@pytest.mark.parametrize("between", ["\n\n", "\n"])
def test_wrapped_paragraphs_give_their_sentences(build, width, between):
    paragraphs = [" ".join(WRITTEN * 3), " ".join(WRITTEN[:2]), " ".join(WRITTEN[2:] + WRITTEN)] * 50
    result, scorer = build(between.join(textwrap.fill(paragraph, width) for paragraph in paragraphs))
    assert "Read 1,000 sentences" in result.err
    assert ("wrapped prose" in result.err) == (width < 100)
    assert scorer == build(TEXT * 250)[1]


def sentences_in(folder, content, name="text.txt", **options):
    (folder / name).write_text(content, encoding="utf-8")
    return [sentence.strip() for sentence in TextFile(str(folder / name), **options) if sentence.strip()]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mrs. Oak met J. Elm, e.g. at 3.30 p.m. on Monday.", "“Why?” she asked.", "No!"],
        ["it is late.", "we must go."],
        ["वह घर गया।", "मैं यहाँ हूँ।"],
        ["أين أنت؟", "أنا هنا."],
        ["他说：“走吧。”", "我们走了！", "好。"],
    ],
)
def test_sentences_end_as_their_script_has_it(tmp_path, sentences):
    assert sentences_in(tmp_path, ("" if "好。" in sentences else " ").join(sentences)) == sentences


@pytest.mark.parametrize(
    "lines",
    [
        ["open the left door", "shut the hall door", "lock the back gate"] * 9,
        ["Open the left door", "Shut the hall door.", "Lock the back gate"] * 9,
        ["Psalm", '"Open the left door."', "Shut the hall door.", "Lock the back gate."],
        ["Well, text, you know, is hard", "Yes", "It is, at times"],
    ],
)
def test_a_list_is_taken_neither_for_wrapped_prose_nor_for_a_table(tmp_path, lines):
    assert sentences_in(tmp_path, "\n".join(lines)) == lines


def test_words_that_a_line_end_splits_are_mended(tmp_path):
    typeset = (
        "The garden was green. A gar-\nden is said to be extra-\nordinary. It has a well-\nknown, well-known gate."
    )
    assert sentences_in(tmp_path, typeset)[1:] == [
        "A garden is said to be extraordinary.",
        "It has a well-known, well-known gate.",
    ]
    assert sentences_in(tmp_path, "Go in. It has a well-\nknown gate.")[1] == "It has a well-known gate."
    assert sentences_in(tmp_path, "今天很好。我们去公\n园看花。明天我们再\n来。")[1:] == [
        "我们去公园看花。",
        "明天我们再来。",
    ]


def test_numbers_are_left_out_and_join_no_words(tmp_path, capsys):
    console.configure(log_level=1)
    entries = model_entries(make_scorer(tmp_path, ["We saw 12 cats.", "We ran."])[1])
    assert ("we", "saw") in entries and ("saw", "cats") not in entries
    assert "1 of 6 words cannot be spelt with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("letters", "written", "words"),
    [
        ("DEHORT", "The door, [noise] the DOOR.", "THE DOOR"),
        ("adiknyıış", "IŞIK YANDI.", "ışık yandı"),
        ("dehortDEHORT,.", "The door, (the) door.", "The door, the door."),
        ("dehort,.", "The door, the Door.", "the door, door."),
        ("dehortDEHORT", "THE DOOR", "the door"),
        ("!aginâ-", "!Gâi ga-ni! Gan.", "!gâi ga-ni! gan"),
    ],
)
def test_case_and_marks_follow_the_alphabet(tmp_path, letters, written, words):
    _, model = make_scorer(tmp_path, [written], Alphabet(tuple(dict.fromkeys(f" {letters}"))))
    assert {word for word in model.words if word[0] != "<"} == set(words.split())


def test_kept_characters_stay(cli, tmp_path):
    (tmp_path / "text").write_text("Kehá:ka ta-na.", encoding="utf-8")
    flags = ("--text", tmp_path / "text", "--bytes_output_mode", "--normalize_text", "--output", tmp_path / "out")
    assert "--keep_characters" in cli("build_scorer", *flags).err
    assert decoder_for(tmp_path / "out", BYTES).lacking_words(["kehá:ka ta-na"]).total() == 2
    assert cli("build_scorer", *flags, "--keep_characters", ":-").code == 0
    assert decoder_for(tmp_path / "out", BYTES).lacking_words(["kehá:ka ta-na."]) == {"ta-na.": 1}


def rows(pattern, sentences=WRITTEN):
    return "".join(pattern.format(number, sentence) + "\n" for number, sentence in enumerate(sentences))


QUOTED = ['"' + sentence.replace('"', '""') + '"' for sentence in WRITTEN]
TABLES = {
    "list.tsv": "sentence_id\tsentence\tsentence_domain\tsource\n" + rows("a{}f\t{}\tgeneral\tsome wiki"),
    "bare quotes.tsv": "client_id\tpath\tsentence\tlocale\n" + rows('c\t{}.mp3\t"{}\ten'),
    "titled.txt": "My list\n\nNumber;Text;Note\n" + rows("{};{};fine", QUOTED),
    "line breaks.csv": "id,sentence,source\n" + rows("{},{},wiki", [each.replace(" ", "\n") for each in QUOTED]),
    "unquoted commas.csv": "id,transcription\n" + rows("{},{}", [each.replace('"', "") for each in WRITTEN]),
    "one column.csv": "Sentence\n" + rows("{1}", QUOTED),
    "other names.csv": "número,frase\n" + rows("{},{}", QUOTED),
    "no header.txt": rows("{}\teng\t{}"),
    "joined.tsv": "".join("id\tsentence\n" + rows("{}\t{}", half) for half in (WRITTEN[:2], WRITTEN[2:])),
    "clips.jsonl": "".join(json.dumps({"audio_filepath": "a.wav", "text": each}) + "\n" for each in WRITTEN),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_its_column_of_text(build, name):
    result, scorer = build(TABLES[name], name=name)
    assert "Read 4 sentences with 19 words" in result.err
    assert scorer == build(TEXT)[1]


@given(
    st.lists(st.sampled_from([*'\n\n\t,"|.- {', "sentence", "Ab", "cd ef", "好", "。"])),
    st.sampled_from(["a", "a.csv"]),
)
def test_any_text_is_read_or_refused(tmp_path_factory, pieces, name):
    try:
        assert "".join(sentences_in(tmp_path_factory.getbasetemp(), "".join(pieces), name)).count("好") <= len(pieces)
    except UserError as error:
        assert name in str(error)


def test_a_table_without_text_is_refused(build):
    result, scorer = build("clip\tduration\na.mp3\t3100\n", name="clip_durations.tsv")
    assert (result.code, scorer) == (2, None)
    assert "no column has sentences" in result.err


def test_excluded_sentences_are_left_out(build, tmp_path):
    (tmp_path / "test.csv").write_text("wav_filename,transcript\na.wav,the dog sat\n")
    result, scorer = build("\n".join(WRITTEN), "--exclude_files", tmp_path / "test.csv")
    assert "Left out 1 sentence" in result.err
    assert scorer == build(TEXT.replace("the dog sat\n", ""))[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "holds no text"),
        ("мама мыла раму", "3 of 3 words cannot be spelt"),
        ("café".encode("cp1252"), "not UTF-8"),
        (lzma.compress(TEXT.encode())[:-20], "unfinished"),
        (bz2.compress("café".encode("cp1252")), "not UTF-8"),
        (b"PK\3\4\0\0\0\0", "not plain text"),
        ("1\tthe dog sat\tder hund sass\n2\ta good dog\tein guter hund\n", "columns 2 and 3 both hold text"),
        ((KENLM_FILES / "model.arpa.gz").read_bytes(), "--arpa"),
    ],
    ids=["empty", "other language", "code page", "cut xz", "packed code page", "zip", "two texts", "arpa"],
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
    assert "is an input" in result.err


def test_only_a_scorer_of_ours_is_replaced(cli, tmp_path):
    ours = make_scorer(tmp_path)[0].read_bytes()
    flags = ("--text", tmp_path / "text.txt", "--bytes_output_mode", "--output")
    for name, content in {
        "notes": b"mine",
        "lm.binary": (KENLM_FILES / "probing.binary").read_bytes(),
        "made.scorer": ours + b"x",
    }.items():
        (tmp_path / name).write_bytes(content)
        result = cli("build_scorer", *flags, tmp_path / name)
        assert (result.code, (tmp_path / name).read_bytes()) == (2, content)
        assert "Read" not in result.err
    (tmp_path / "released.scorer").write_bytes(ours)
    assert cli("build_scorer", *flags, tmp_path / "released.scorer").code == 0
    assert decoder_for(tmp_path / "released.scorer", BYTES).scorer.bytes_mode


@pytest.mark.parametrize("missing", ["--text", "--output", "--alphabet_config_path"])
def test_a_missing_flag_is_named(cli, tmp_path, missing):
    flags = {"--text": "a.txt", "--output": tmp_path / "a.scorer", "--alphabet_config_path": "alphabet.txt"}
    result = cli("build_scorer", *(word for flag in flags.items() if flag[0] != missing for word in flag))
    assert result.code == 2
    assert missing in result.err


def test_a_packaged_arpa_file_decodes_as_the_file_itself(cli, tmp_path):
    arpa, output = KENLM_FILES / "model.arpa.gz", tmp_path / "a.scorer"
    flags = ("--arpa", arpa, "--alphabet_config_path", write_alphabet(tmp_path), "--output", output)
    result = cli("build_scorer", *flags, "--top_k", 5, "--closed_vocabulary")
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


CHINESE = Alphabet(tuple(" 今天气很好我们去公园"))
SEGMENTED = ["今天 天气 很 好", "我们 去 公园", "我们 今天 去 公园"]
SPACINGS = {
    "words": SEGMENTED,
    "none": [sentence.replace(" ", "") for sentence in SEGMENTED],
    "characters": [" ".join(sentence.replace(" ", "")) for sentence in SEGMENTED],
}


@pytest.mark.parametrize("said", SPACINGS)
@pytest.mark.parametrize(
    ("alphabet", "text"), [*((BYTES, text) for text in SPACINGS), (CHINESE, "none"), (CHINESE, "characters")]
)
def test_spaces_follow_the_network_however_the_text_has_them(tmp_path, alphabet, text, said):
    decoder = decoder_for(make_scorer(tmp_path, SPACINGS[text] * 5, alphabet)[0], alphabet, beam_width=32)
    for sentence in SPACINGS[said]:
        assert decoder.decode(spoken(sentence, alphabet, margin=10)) == sentence
    assert not decoder.unknown_words(SPACINGS[said])


@pytest.mark.parametrize("alphabet", [CHINESE, BYTES])
def test_a_scorer_that_needs_spaces_is_named_when_the_network_writes_none(cli, tmp_path, capsys, alphabet):
    text, clips, path = tmp_path / "text", tmp_path / "train.csv", tmp_path / "lm"
    text.write_text("\n".join(SEGMENTED), encoding="utf-8")
    clips.write_text("wav_filename,transcript\n" + rows("{}.wav,{}", SPACINGS["none"]), encoding="utf-8")
    mode = (
        ["--bytes_output_mode"]
        if alphabet.bytes_mode
        else ["--alphabet_config_path", write_alphabet(tmp_path, alphabet)]
    )

    def notices(said):
        decoder = decoder_for(path, alphabet, beam_width=8)
        for sentence in SPACINGS[said] * 2:
            decoder.decode(spoken(sentence, alphabet))
        return capsys.readouterr().err

    assert cli("build_scorer", "--text", text, *mode, "--output", path, "--keep_spaces").code == 0
    assert notices("words") == ""
    assert notices("none").count("needs spaces between words, but the model writes none") == 1
    assert cli("build_scorer", "--text", text, "--text", clips, *mode, "--output", path).code == 0
    assert notices("none") == ""
