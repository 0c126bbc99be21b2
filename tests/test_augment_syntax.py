import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpora import make_csv
from deepspeech_tf import console
from deepspeech_tf.cli import flags
from deepspeech_tf.config.augmentation import AugmentationOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.data import augment
from deepspeech_tf.data.augment.kinds import KINDS
from deepspeech_tf.data.augment.speed import parse_factors
from deepspeech_tf.data.augment.syntax import parse
from deepspeech_tf.errors import UserError
from helpers import DATA

DEEPSPEECH_DEFAULTS = [
    "overlay[source=noise.csv,snr=3,layers=1]",
    "reverb[delay=20,decay=10]",
    "resample[rate=8000]",
    "codec[bitrate=3200]",
    "volume[dbfs=3.0103]",
    "pitch[pitch=1.075~0.125]",
    "tempo[factor=1.1,max_time=-1]",
    "warp[nt=1,nf=1,wt=0.1,wf=0]",
    "frequency_mask[n=3,size=2]",
    "time_mask[domain=spectrogram,n=3,size=10]",
    "dropout[domain=spectrogram,rate=0.05]",
    "add[domain=features,stddev=5]",
    "multiply[domain=features,stddev=5]",
]


@pytest.fixture
def checked(capsys):
    """What the check before training says of these options."""

    def check(**options):
        console.configure(1)
        config = Config.of(**options)
        augment.check(config.augmentation, config.features)
        return capsys.readouterr().err

    return check


@pytest.mark.parametrize("full", DEEPSPEECH_DEFAULTS)
def test_defaults_are_deepspeechs(full):
    bare = "overlay[source=noise.csv]" if full.startswith("overlay") else full.partition("[")[0]
    assert [str(each) for each in parse([bare])] == [full]


@pytest.mark.parametrize(
    ("text", "clock", "lowest", "highest"),
    [
        ("volume[dbfs=-10]", 0.3, -10, -10),
        ("volume[dbfs=-10~4]", 0.3, -14, -6),
        ("volume[dbfs=-10:-40]", 0.5, -25, -25),
        ("volume[dbfs=-10:-40~1e1]", 1, -50, -30),
        ("volume[dbfs=-10:-40]", 1.5, -40, -40),
        ("frequency_mask[n=3:10~2]", 0.2, 2, 6),
        ("frequency_mask[n=1~3]", 0, 0, 4),
        ("add[stddev=0~0.5]", 0, -0.5, 0.5),
    ],
)
def test_ranges(text, clock, lowest, highest):
    value, random = next(iter(parse([text])[0].ranges.values())), np.random.default_rng(0)
    draws = [value.draw(clock, random) for _ in range(500)]
    assert (min(draws), max(draws)) == pytest.approx((lowest, highest), abs=(highest - lowest) / 50)
    assert all(isinstance(draw, int) for draw in draws) == text.startswith("frequency")


def test_every_spelling_of_a_list_gives_the_same(tmp_path):
    first, second = "reverb[p=0.1,delay=50~30]", "volume[dbfs=-10:-40]"
    known = options_by_name([AugmentationOptions])
    (tmp_path / "a.yaml").write_text(f"augment:\n  - {first}\n  - {second}\nspeed_factors: [0.9, 1, 1.1]\n")
    spellings = [
        flags.parse(["--augment", first, "--augment", second, "--speed_factors", "0.9,1,1.1"], known, False)[0],
        flags.parse(["--augment", first, second, "--speed_factors", "1.1", "0.9", "1.0"], known, False)[0],
        {"augment": f"{first} {second}", "speed_factors": "[0.9, 1, 1.1]"},
        {"augment": f" reverb [ p = 0.1, delay = 50 ~ 30, ], {second}", "speed_factors": [0.9, 1, 1.1]},
        {"config": tmp_path / "a.yaml"},
    ]
    for spelling in spellings:
        options = Config.of(**spelling).augmentation
        assert parse(options.augment) == parse([first, second])
        assert parse_factors(options.speed_factors) == (0.9, 1, 1.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("volume reverbe[p=1]", '"reverbe[p=1]": there is no augmentation "reverbe". Did you mean "reverb"?'),
        ("specaugment", 'Did you mean "spec_augment"?'),
        ("speed[factor=1.1]", "use --speed_factors."),
        ("reverb[dely=3]", 'no setting "dely". Did you mean "delay"?'),
        ("pitch[domain=signal]", "Choose from p, pitch."),
        ("add[domain=feature]", 'Did you mean "features"?'),
        ("reverb[p=0.1,", "brackets do not match"),
        ("reverb(p=0.1)", "this is not an augmentation"),
        ("reverb[p=0,1]", "decimals with a point"),
        ("reverb[p=1,p=0]", "p is set twice"),
        ("reverb[p=10]", "p must stay from 0 to 1"),
        ("reverb[p=0:1]", "p takes one number"),
        ("reverb[delay=nan]", "delay must be a number or a range"),
        ("reverb[delay=1e999]", "delay must stay from 0 to 2000"),
        ("reverb[delay=20~-5]", "a positive number after ~"),
        ("tempo[factor=1~1]", "factor must stay from 0.25 to 4"),
        ("frequency_mask[n=1.5]", "n takes whole numbers"),
        ("frequency_mask[n=-1]", "n must stay from 0 to 100"),
        ("overlay", "Write overlay[source=noise.csv]"),
        ("overlay[source=absent.csv]", "absent.csv does not exist"),
    ],
)
def test_mistakes_give_place_cause_and_fix(checked, text, message):
    with pytest.raises(UserError, match=f"^--augment .*{re.escape(message)}"):
        checked(augment=text)


@pytest.mark.parametrize("text", ["0,9", "fast", "90", "0.9:1.1", "nan", [1 + n / 100 for n in range(20)]])
def test_wrong_speed_factors_are_refused(checked, text):
    with pytest.raises(UserError, match=r"^--speed_factors"):
        checked(speed_factors=text)


def test_unusable_overlay_clip_is_named_before_training(checked, tmp_path):
    csv = make_csv(tmp_path / "noise.csv", 2)
    assert "Warning" not in checked(augment=f"overlay[source={csv}]")
    next(path for path in tmp_path.iterdir() if path != csv).write_text("<html>")
    with pytest.raises(UserError, match=r"(?s)1 clip of .*noise.csv, line \d: .*web page"):
        checked(augment=f"overlay[source={csv}]")


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"augment": "add", "feature_normalization": "band"}, "drowns normalised features"),
        ({"augment": "multiply", "feature_normalization": "all"}, "drowns normalised features"),
        ({"augment": "add[domain=signal]"}, "drowns samples"),
        ({"augment": "dropout[rate=0.95]"}, "zeroes up to 95%"),
        ({"augment": "codec"}, "raised"),
        ({"augment": "volume[p=0]"}, "no effect"),
        ({"augment": "resample[rate=16000]"}, "no effect"),
        ({"augment": "warp[nf=0]"}, "no effect"),
        ({"augment": "tempo[max_time=10]"}, "in ms"),
        ({"augment": "frequency_mask[size=30]", "feature_type": "logmel"}, "all 64 bands"),
        ({"augment": "spec_augment[freq_width=27]"}, "all 26 bands"),
        ({"augment": "spec_augment[time_width=0.05]"}, "no time is masked"),
        ({"augment": "spec_augment[warp=5]"}, "nothing is warped"),
        ({"speed_factors": "1"}, "no effect"),
    ],
)
def test_senseless_settings_are_warned_of(checked, options, warning):
    assert re.search(f"^Warning: .*{warning}", checked(**options))


def test_one_line_gives_all_in_the_order_applied(checked):
    said = checked(augment="add tempo time_mask[domain=signal] pitch volume reverb[p=0.5]", speed_factors="1.1,0.9")
    assert said.count("\n") == 1
    assert re.findall(r"then (\w+)", said) == ["volume", "reverb", "time_mask", "tempo", "pitch", "add"]
    assert "speeds 0.9, 1.1; " in said
    assert not checked()


def test_checking_needs_no_tensorflow():
    script = "import sys, deepspeech_tf.data.augment; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=DATA.parent).returncode == 0


NUMBERS = st.sampled_from(["0", "1", "2", ".5", "-3", "1e3", "1e999", "nan", "", "\u0663", "signal", "a b"])
VALUES = st.lists(NUMBERS | st.sampled_from(":~"), max_size=5).map("".join)


@st.composite
def near_misses(draw):
    name = draw(st.sampled_from(list(KINDS)))
    keys = st.sampled_from(["p", "domain", "source", *KINDS[name].parameters])
    settings = draw(st.lists(st.tuples(keys, NUMBERS | VALUES).map("=".join), max_size=3))
    return f"{name}[{','.join(settings)}]"


@given(st.lists(near_misses() | st.text("adp[]=,:~ 01.\n") | st.text(), max_size=2))
def test_any_text_is_refused_or_reads_back_the_same(texts):
    try:
        found = parse(texts)
    except UserError as error:
        assert str(error).startswith('--augment "')
    else:
        assert parse(map(str, found)) == found


@given(st.lists(VALUES | st.text(), max_size=3))
def test_any_speed_factors_are_refused_or_in_range(texts):
    try:
        assert all(0.5 <= factor <= 2 for factor in parse_factors(texts))
    except UserError as error:
        assert str(error).startswith("--speed_factors")
