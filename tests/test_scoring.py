"""Error rates, their order and their summary."""

import math

import pytest

from deepspeech_tf.inference.scoring import Evaluation, format_report, has_words, ranked, score_clip


def test_errors_are_pooled_and_never_capped():
    clips = [score_clip("a", "one two three", "one too three", 1.0), score_clip("b", "no", "a b c d e f g h i", 3.0)]
    assert (clips[1].wer, clips[1].cer) == (9, 8.5)
    assert (
        format_report(Evaluation("t.csv", clips), 0) == "Test on t.csv - WER: 2.500000, CER: 1.200000, loss: 2.000000"
    )


def test_the_worst_among_ties_are_the_really_worst():
    clips = [
        score_clip("no loss", "ab cd", "", math.nan),
        score_clip("wrong text", "ab cd", "xy zw", 90.0),
        score_clip("near", "ab cd", "ax cx", 5.0),
        score_clip("good", "ab cd", "ab cd", 1.0),
        score_clip("near, less sure", "ab cd", "ax cx", 9.0),
    ]
    order = ranked(clips, by_cer=False)
    assert [clip.wav_filename for clip in order] == ["good", "near", "near, less sure", "wrong text", "no loss"]
    assert "wav: wrong text" in format_report(Evaluation("t.csv", order), 2).partition("Worst WER:")[2]


@pytest.mark.parametrize(
    ("transcripts", "expected"),
    [
        (["今天天气很好", "买菜", "我用 python 写程序"], False),
        (["きょうはいいてんきですね"], False),
        (["วันนี้อากาศดีมาก เราไปเดินเล่นกัน"], False),
        (["openthegardengate", "lockthekitchendoor"], False),
        (["今天 天气 很 好"], True),
        (["yes", "no", "seven"], True),
        (["오늘 날씨가 좋아요"], True),
        (["tusaatsiarunnanngittualuujunga qujannamiik"], True),
    ],
)
def test_text_without_spaces_is_told_from_single_words(transcripts, expected):
    assert has_words(transcripts) == expected


def test_text_without_spaces_leads_with_cer():
    report = format_report(Evaluation("zh.csv", [score_clip("a", "今天天气很好", "今天天汽很好", 2.0)]), 1)
    assert report.startswith("Test on zh.csv - CER: 0.166667, WER: 1.000000")
    assert ("no words to count" in report, "Worst CER:" in report) == (True, True)
