"""align: the search on simulated logits, the text as people have it, and the command on real audio."""

import csv
import json
import os
import textwrap
import tracemalloc

import numpy as np
import pytest
import soundfile

from corpora import demo_rows, make_csv
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.data.audio.reading import read_audio
from deepspeech_tf.data.manifests.csv import read_csv
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference import align_output, alignment, formats
from deepspeech_tf.inference.align_search import hear
from deepspeech_tf.inference.align_text import Line, read_text_lines
from deepspeech_tf.inference.transcript import Transcript, Utterance, Word

FRAME_S, RATE = 0.02, 16000


def sentences(number, seed):
    """Of a made-up language with 600 words, a few of them common."""
    syllables = [consonant + vowel for consonant in "bdgklmnrstw" for vowel in "aeiou"]
    random = np.random.default_rng(0)
    words = ["".join(random.choice(syllables, random.integers(1, 4))) for _ in range(600)]
    random = np.random.default_rng(seed)
    return [" ".join(words[int(600**x) - 1] for x in random.random(random.integers(5, 13))) for _ in range(number)]


def speak(said, wrong=0.0, pause_s=0.8, alphabet=ENGLISH):
    """What a network hears that gets this share of the labels wrong, and each sentence's true times."""
    random, pieces, times, time_s = np.random.default_rng(0), [], [], 1.0
    used = np.unique(alphabet.encode("".join(said[:50])))
    for sentence in said:
        labels = np.array(alphabet.encode(sentence))
        logits = random.normal(0, 1, (len(labels), 4, alphabet.num_classes))  # four frames for each label
        logits[:, :, -1] = 9
        luck, others = random.random(len(labels)), random.choice(used, len(labels))
        for index in np.flatnonzero(luck < wrong):  # half replaced, a third missed, and the rest added
            if luck[index] < wrong / 2:
                logits[index, 1, others[index]] = 15
            elif luck[index] < wrong * 5 / 6:
                logits[index, 1, -1] = 15
            else:
                logits[index, 3, others[index]] = 15
        logits[np.arange(len(labels)), 1, labels] = np.where(luck < wrong * 5 / 6, random.uniform(0, 14, len(luck)), 15)
        end_s = time_s + 4 * len(labels) * FRAME_S
        pieces.append((time_s, end_s + pause_s, logits.reshape(-1, alphabet.num_classes)))
        times.append((time_s, end_s))
        time_s = end_s + pause_s
    return hear(pieces, alphabet, FRAME_S), times


def aligned(written, heard, alphabet=ENGLISH, **options):
    lines = [Line(number, text) for number, text in enumerate(written, 1)]
    return alignment.align(lines, heard, alphabet, TextOptions(**options), 20)


def count_right(result, truth):
    """`truth` has each line's times, or None. Returns the lines placed within 0.5 s, and the unspoken ones placed."""
    placed = [(truth[each.line - 1], each) for each in result.placed]
    right = sum(np.allclose(times, (each.start_s, each.end_s), 0, 0.5) for times, each in placed if times)
    return right, sum(times is None for times, _ in placed)


@pytest.mark.parametrize("wrong", [0, 0.25])
def test_lines_are_placed_among_untranscribed_speech_and_unspoken_lines(wrong):
    said, others = sentences(200, 1), iter(sentences(40, 2))
    heard, times = speak(said, wrong)
    rows = []
    for index, row in enumerate(zip(said, times, strict=True)):
        if index % 5 == 3:  # half of them stand in for a sentence that was said
            rows.append((next(others), None))
        rows += [row] * (index % 10 != 3)
    written, truth = zip(*rows, strict=True)
    result = aligned(written, heard)
    right, kept = count_right(result, truth)
    assert right >= (178 if wrong else 180) and kept == 0
    assert sum(each.problem == alignment.UNTRANSCRIBED for each in result.passages) == 20
    assert sorted(each.line for each in result.passages if each.line) == list(range(1, len(written) + 1))


def test_a_few_lines_are_found_between_minutes_without_text_and_pages_never_spoken():
    first, second, third = sentences(20, 1), sentences(3, 2), sentences(20, 3)
    heard, times = speak([*sentences(150, 4), *first, *sentences(200, 5), *second, *third, *sentences(50, 6)], 0.25)
    written = [*sentences(120, 7), *first, *second, *sentences(300, 8), *third, *sentences(100, 9)]
    truth = [*[None] * 120, *times[150:170], *times[370:373], *[None] * 300, *times[373:393], *[None] * 100]
    result = aligned(written, heard)
    right, kept = count_right(result, truth)
    assert right >= 41 and kept <= 3
    assert [each.text for each in result.placed if each.text in second] == second
    align_output.require_match(result, "b.txt", "a.wav")


def test_repeated_lines_each_get_their_own_times():
    said = [each for sentence in sentences(20, 1) for each in [sentence] * 3] * 3 + sentences(1, 2) * 60
    heard, times = speak(said, 0.25)
    assert count_right(aligned(said, heard), times)[0] >= 237


def test_a_line_that_is_written_twice_and_said_once_is_placed_once():
    one, two, three = sentences(3, 1)
    result = aligned([one, two, two, three], speak([one, two, three, three])[0])
    assert [each.text for each in result.placed] == [one, two, three]
    assert sorted(each.problem for each in result.passages)[3:] == [alignment.NOT_FOUND, alignment.UNTRANSCRIBED]


def test_the_wrong_text_is_refused_and_a_part_of_the_right_one_is_not():
    said = sentences(60, 1)
    heard, _ = speak(said, 0.25)
    with pytest.raises(UserError, match=r"b\.txt does not seem to be the text of a\.wav"):
        align_output.require_match(aligned(sentences(60, 2), heard), "b.txt", "a.wav")
    align_output.require_match(aligned(said[30:34], heard), "b.txt", "a.wav")
    with pytest.raises(UserError, match="no speech"):
        align_output.require_match(aligned(said, hear([], ENGLISH, FRAME_S)), "b.txt", "a.wav")


def test_digits_foreign_letters_and_punctuation_keep_their_place():
    said = ["nineteen eighty four was a cold year", "the cafe in lodz was shut", "it cost five dollars", "we went home"]
    written = ["1984 was a cold year.", "“The café in Łódź — was [loud noise] shut!”", "It cost $5", "We went xxx home"]
    heard, times = speak(said)
    result = aligned([*written, "[music]", "17"], heard)
    assert count_right(result, times) == (4, 0)
    assert [each.text for each in result.placed] == written
    assert [word.text for word in result.placed[1].words] == [
        "“The",
        "café",
        "in",
        "Łódź —",
        "was [loud noise]",
        "shut!”",
    ]
    assert result.placed[1].transcript == "the café in łódź was shut"
    assert set(result.unknown_letters) == set("éłóź")
    problems = [alignment.UNSPELT, "", alignment.UNSPELT, alignment.UNINTELLIGIBLE, *[alignment.NO_LETTERS] * 2]
    assert [each.problem for each in result.passages] == problems


def test_digits_that_are_letters_are_trained_on():
    [passage] = aligned(["Ma3 ki2lo natu1"], speak(["ma kilo natu"])[0], keep_characters="123").passages
    assert (passage.transcript, passage.problem) == ("ma3 ki2lo natu1", "")


@pytest.mark.parametrize("alphabet", [BYTES, Alphabet(tuple("今天气很好我们去公园散步吧"))])
def test_text_without_spaces(alphabet):
    heard, times = speak(["今天天气很好", "我们去公园散步吧"], alphabet=alphabet)
    result = aligned(["今天天气很好。", "我们去公园，散步吧！"], heard, alphabet)
    assert count_right(result, times) == (2, 0)
    assert [word.text for word in result.placed[1].words] == ["我", "们", "去", "公", "园，", "散", "步", "吧！"]


def test_a_line_that_lacks_several_spoken_words_is_no_clip_to_train_on():
    before, after = " ".join(sentences(2, 1)), " ".join(sentences(2, 2))
    [passage] = aligned([f"{before} {after}"], speak([f"{before} which is what they told me {after}"])[0]).passages
    assert passage.problem == alignment.DIFFERS and "they told me" in passage.heard


def test_text_without_any_punctuation_is_cut_at_pauses_and_loses_no_word():
    said = sentences(60, 1)
    heard, times = speak(said, 0.1)
    clips = aligned([" ".join(said)], heard).passages
    assert " ".join(each.transcript for each in clips) == " ".join(said)
    assert all(4 < each.end_s - each.start_s <= 20 and not each.problem for each in clips)
    assert all(min(abs(each.start_s - start_s) for start_s, _ in times) < 0.5 for each in clips)


def test_margins_never_overlap_where_speech_runs_on():
    said = sentences(30, 1)
    clips = aligned(said, speak(said, 0.25, pause_s=0)[0]).placed
    bounds = [
        time for each in clips for time in (each.start_s, each.words[0].start_s, each.words[-1].end_s, each.end_s)
    ]
    assert len(clips) == 30 and bounds == sorted(bounds)


@pytest.mark.slow
@pytest.mark.parametrize("text_seed", [1, 2], ids=["right text", "wrong text"])
def test_memory_grows_linearly(text_seed):
    peaks = []
    for number in (10, 120, 360):  # the first loads the kernels
        heard, written = speak(sentences(number, 1))[0], sentences(number, text_seed)
        tracemalloc.start()
        aligned(written, heard)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 4 * peaks[1]


PROSE = [
    "Mrs. Okemba came down to the river before the sun was up.",
    "“Who has taken my canoe?” she asked the children on the bank.",
    "Nobody answered her, for they had all been told to say nothing.",
    "So she sat in the shade and waited until the evening came.",
]


def read(tmp_path, content, encoding="utf-8"):
    (tmp_path / "talk.txt").write_bytes(content.encode(encoding))
    return read_text_lines(str(tmp_path / "talk.txt"))


@pytest.mark.parametrize(
    ("content", "encoding", "numbers"),
    [
        ("\n".join(PROSE), "utf-8", [1, 2, 3, 4]),
        ("\r\n\r\n".join(PROSE), "utf-16", [1, 3, 5, 7]),
        ("\n" + " ".join(PROSE), "utf-8-sig", [2, 2, 2, 2]),
        (textwrap.fill(" ".join(PROSE), 50), "utf-32", [1, 2, 3, 4]),
        ("\n".join(f"{number}. {each}" for number, each in enumerate(PROSE, 9)), "utf-8", [1, 2, 3, 4]),
        (" ".join(f"{number} {each}" for number, each in enumerate(PROSE, 1)), "utf-8", [1, 1, 1, 1]),
    ],
)
def test_text_as_people_have_it_gives_the_same_sentences(tmp_path, content, encoding, numbers):
    assert read(tmp_path, content, encoding) == list(map(Line, numbers, PROSE))


def test_a_short_line_stays_whole_and_a_spoken_number_stays(tmp_path):
    lines = ["Yes. I saw it. Did you?", "12 men came.", "She said: no.", "40 went back."]
    assert [line.text for line in read(tmp_path, "\n".join(lines))] == lines


def test_the_names_in_an_interview_become_speakers(tmp_path):
    lines = read(tmp_path, "Ana: Where?\nOld Man: By the river.\nIt was dark.\nAna: And then?\nOld Man:\nWe ran.")
    assert [line.text for line in lines] == ["Where?", "By the river.", "It was dark.", "And then?", "We ran."]
    assert [line.speaker for line in lines] == ["Ana", "Old Man", "Old Man", "Ana", "Old Man"]


@pytest.mark.parametrize(
    "lines",
    [
        ["She said: no.", "He went.", "She said: yes.", "She said: wait."],
        ["Né: ki' wà:kehre.", "Tó: nika:ien.", "Né: tsi iá:ken.", "Né: o:nen.", "Hen kwah.", "Tó: ka'."],
    ],
)
def test_words_before_a_colon_that_are_no_names_stay(tmp_path, lines):
    assert [line.text for line in read(tmp_path, "\n".join(lines))] == lines


@pytest.mark.parametrize(
    "form",
    [
        "00:0{n}:15 {text}\n",
        "({n}:15) {text}\n",
        "{n}:15\n{text}\n",
        "{n}\n0:0{n}:15,0 --> 0:0{n}:19,0\n<i>{text}</i>\n\n",
    ],
)
def test_time_stamps_and_the_times_of_subtitles_are_no_text(tmp_path, form):
    content = "".join(form.format(n=number, text=text) for number, text in enumerate(PROSE, 1))
    assert [line.text for line in read(tmp_path, content)] == PROSE


def drafted(folder, said, output_format="text", joint=" "):
    """What `transcribe` writes for a recording of these utterances, as a copy outside its output folder."""
    (folder / "talk.wav").write_bytes(str(folder).encode())
    words = [
        tuple(Word(word, 9 * n + k / 2, 9 * n + k / 2 + 0.4) for k, word in enumerate(text.split()))
        for n, text in enumerate(said)
    ]
    utterances = tuple(
        Utterance(text, own[0].start_s, own[-1].end_s, own) for text, own in zip(said, words, strict=True)
    )
    result = Transcript(joint.join(said), sum(words, ()), 9 * len(said), utterances)
    return formats.draft_text(result, output_format, str(folder / "talk.wav"), folder / "draft")


def read_for_recording(folder, content):
    (folder / "talk.txt").write_text(content)
    return read_text_lines(str(folder / "talk.txt"), recording=str(folder / "talk.wav"))


@pytest.mark.parametrize("output_format", ["text", "json", "srt", "vtt", "csv", "eaf", "textgrid"])
def test_an_untouched_draft_is_refused_in_every_format(tmp_path, output_format):
    with pytest.raises(UserError, match=r"a model's draft|has times already"):
        read_for_recording(tmp_path, drafted(tmp_path, sentences(9, 1), output_format))


@pytest.mark.parametrize(("said", "joint"), [(sentences(9, 1), " "), (["今天很冷", "我们回家", "吃饭"], "")])
def test_a_draft_that_was_only_punctuated_or_exported_from_an_editor_is_refused(tmp_path, said, joint):
    drafted(tmp_path, said, "eaf")
    with pytest.raises(UserError, match="a model's draft"):
        read_for_recording(tmp_path, textwrap.fill(f".{joint}".join(map(str.capitalize, said)), 50))


@pytest.mark.parametrize(("output_format", "separator"), [("text", "\n"), ("text", " "), ("vtt", "")])
def test_only_the_corrected_part_of_a_draft_is_placed(tmp_path, output_format, separator):
    said = sentences(30, 1)
    wrong = [*said[:12], f"zuzu {said[12]}", *said[13:]]
    content = drafted(tmp_path, wrong, output_format).replace("zuzu ", "")
    lines = read_for_recording(tmp_path, separator.join(said) if separator else content)
    result = alignment.align(lines, speak(said)[0], ENGLISH, TextOptions(), 20)
    [corrected] = result.placed
    assert corrected.text in said[12] and len(corrected.text) >= min(30, len(said[12]))
    assert {each.problem for each in result.passages} == {"", alignment.DRAFT}


def test_a_persons_text_may_share_a_line_with_a_draft_or_be_older_than_it(tmp_path):
    said = sentences(30, 1)
    drafted(tmp_path, [said[0], *(f"{each} zuzu" for each in said[1:])])
    assert not any(line.is_draft for line in read_for_recording(tmp_path, "\n".join(said)))
    os.utime(tmp_path / "talk.txt", (1e9, 1e9))
    drafted(tmp_path, said)
    assert not any(
        line.is_draft for line in read_text_lines(str(tmp_path / "talk.txt"), "", str(tmp_path / "talk.wav"))
    )


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [("\n * * *\n", "utf-8", "no words"), ("déjà vu", "cp1252", "not UTF-8"), ("Ã©tÃ© Ã©tÃ©", "utf-8", "garbled")],
)
def test_text_that_cannot_be_used_is_refused(tmp_path, content, encoding, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, content, encoding)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model that has learnt three clips by heart."""
    from deepspeech_tf import api

    folder = tmp_path_factory.mktemp("by_heart")
    options = {"n_hidden": 64, "layer_norm": True, "learning_rate": 0.004, "dropout_rate": 0, "epochs": 12}
    clips = make_csv(folder / "clips.csv", 3)
    api.train(train_files=[clips] * 20, train_batch_size=3, checkpoint_dir=folder / "run", **options)
    return folder / "run"


@pytest.fixture
def talk(tmp_path, monkeypatch):
    """talk.wav has the three clips, and talk.txt lacks the first. Returns the text and times of the other two."""
    monkeypatch.chdir(tmp_path)
    audio, said = np.zeros(RATE), []
    for path, text in demo_rows(3):
        samples = read_audio(path, RATE).samples
        said.append((text, len(audio) / RATE, (len(audio) + len(samples)) / RATE))
        audio = np.concatenate([audio, samples, np.zeros(2 * RATE)])
    soundfile.write("talk.wav", audio, RATE)
    (tmp_path / "talk.txt").write_text(f"{said[1][0].title()}!\nNobody ever spoke this.\n{said[2][0].upper()}\n")
    return said[1:]


def test_the_command_writes_clips_that_train_accepts_and_lists_the_rest(cli, run, talk, tmp_path):
    result = cli("align", "--checkpoint_dir", run, "--text", "talk.txt", "--output_dir", "out", "talk.wav")
    assert result.code == 0 and "Left out 1 line (at line 2): not found" in result.err
    clips = read_csv("out/talk.csv")
    assert [clip.transcript for clip in clips] == [text for text, *_ in talk]
    assert np.allclose([(clip.start, clip.end) for clip in clips], [times for _, *times in talk], 0, 0.5)
    problems = csv.DictReader((tmp_path / "out/talk.problems.csv").read_text().splitlines())
    assert {row["problem"]: row["line"] for row in problems} == {alignment.UNTRANSCRIBED: "", alignment.NOT_FOUND: "2"}
    assert cli("check_data", "--train_files", "out/talk.csv", "--alphabet_config_path", run / "alphabet.txt").code == 0

    assert cli("transcribe", "--checkpoint_dir", run, "--output_dir", "drafts", "talk.wav").code == 0
    words = ("align", "--checkpoint_dir", run, "--text", "drafts/talk.txt", "--output_dir", "of_draft", "talk.wav")
    assert "a model's draft" in cli(*words).err and cli(*words, "--text_checked").code == 0

    (tmp_path / "out/talk.csv").write_text("corrected")
    again = cli("align", "--checkpoint_dir", run, "--text", "talk.txt", "--output_dir", "out", "talk.wav")
    assert again.code == 2 and (tmp_path / "out/talk.csv").read_text() == "corrected"


@pytest.mark.parametrize("output_format", ["eaf", "textgrid", "srt", "vtt", "json"])
def test_files_for_people_keep_their_spelling(tmp_path, output_format):
    written = ["It was Cold, in 1984!", "Nobody spoke thus.", "WE WENT HOME"]
    result = aligned(written, speak(["it was cold in nineteen eighty four", "we went home"])[0])
    content = align_output.result_text(result, output_format, "talk.wav", tmp_path / "talk", 10)
    assert written[0] in content and written[2] in content
    if output_format == "json":
        assert [each["line"] for each in json.loads(content)["unplaced"]] == [2]
    else:
        assert "Nobody" not in content


def test_an_unspoken_line_that_resembles_untranscribed_speech_is_not_kept():
    said = sentences(20, 1)
    heard, _ = speak(["switch off the garden heater", *sentences(3, 2), *said])
    result = aligned(["switch off the kitchen heater", *sentences(3, 3), *said], heard)
    assert [each.text for each in result.placed] == said


@pytest.mark.slow
def test_the_command_writes_nothing_for_the_wrong_text(cli, run, talk, tmp_path):
    (tmp_path / "talk.txt").write_text("\n".join(PROSE))
    result = cli("align", "--checkpoint_dir", run, "--text", "talk.txt", "--output_dir", "out", "talk.wav")
    assert result.code == 2 and "does not seem to be the text" in result.err and not (tmp_path / "out").exists()
