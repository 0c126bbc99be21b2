"""Each optimiser against its formula, the schedules, and averaging."""

import numpy as np
import pytest

from corpora import TINY, events, make_csv, stored
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.archive import read_checkpoint
from deepspeech_tf.config.training import OptimizerOptions, TrainingOptions
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.training.optimizers import build_optimizer, rate_at
from deepspeech_tf.training.progress import Progress
from steps import make_batch, make_step, micro_batches

START, *GRADIENTS = np.random.default_rng(0).normal(size=(5, 3, 4)).astype(np.float32)


def after_updates(**options):
    weight = tf.Variable(START)
    optimizer = build_optimizer({"layer/kernel": weight}, OptimizerOptions(**options), "layer")
    for gradient in GRADIENTS:
        optimizer.apply([tf.constant(gradient)], tf.constant(0.1), tf.constant(True))
    return weight.numpy()


@pytest.mark.parametrize("beta2", [0.0, 0.5])
def test_novograd_follows_its_formula(beta2):
    w, m, v = START, 0, None
    for g in GRADIENTS:
        v = (g**2).sum() if v is None else beta2 * v + (1 - beta2) * (g**2).sum()
        m = 0.95 * m + g / np.sqrt(v + 1e-2) + 0.3 * w
        w = w - 0.1 * m
    found = after_updates(optimizer="novograd", beta1=0.95, beta2=beta2, epsilon=1e-2, weight_decay=0.3)
    np.testing.assert_allclose(found, w, atol=1e-6)


@pytest.mark.parametrize(("optimizer", "decay"), [("adam", 0), ("adamw", 0.3)])
def test_adam_follows_deepspeechs_formula_and_only_adamw_decays(optimizer, decay):
    w, m, v = START, 0, 0
    for t, g in enumerate(GRADIENTS, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w * (1 - 0.1 * decay) - 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-3)
    np.testing.assert_allclose(after_updates(optimizer=optimizer, epsilon=1e-3, weight_decay=0.3), w, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "shape", "rows"),
    [("conv/kernel", (3, 2, 4), 6), ("dense/kernel", (4, 6), 4), ("attention/query/kernel", (4, 2, 3), 4)],
)
def test_muon_moves_a_hidden_kernel_by_the_quintic_of_its_singular_values_and_the_output_as_adamw(name, shape, rows):
    start, *gradients = np.random.default_rng(1).normal(size=(5, *shape)).astype(np.float32)
    hidden, output = tf.Variable(start), tf.Variable(START)
    options = OptimizerOptions(optimizer="muon", weight_decay=0.3)
    optimizer = build_optimizer({name: hidden, "output/kernel": output}, options, "output")
    w, m = start, 0
    for g, other in zip(gradients, GRADIENTS, strict=True):
        optimizer.apply([tf.constant(g), tf.constant(other)], tf.constant(0.1), tf.constant(True))
        m = 0.9 * m + g
        u, s, v = np.linalg.svd((0.9 * m + g).reshape(rows, -1), full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(4):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        w = w * (1 - 0.1 * 0.3) - 0.1 * 0.2 * np.sqrt(6) * (u * s @ v).reshape(shape)
    np.testing.assert_allclose(hidden, w, atol=1e-5)
    assert np.array_equal(output, after_updates(optimizer="adamw", weight_decay=0.3))


@pytest.mark.parametrize("limit", [0, 0.5])
def test_optimiser_gets_the_clipped_mean_gradient(limit):
    step, batch = make_step(gradient_clip_norm=limit), make_batch([12, 10])
    mean = [each.numpy() / 2 for each in step.accumulate(micro_batches(batch), 0)[1][0].gradients]
    expected = mean[-1] * (limit / np.sqrt(sum((each**2).sum() for each in mean)) if limit else 1)
    step(micro_batches(batch), 0, 0.01)
    np.testing.assert_allclose(step.state["layer_6/bias/m"], 0.1 * expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [0.5, 1, 1, 1]), ("cosine", [0.5, 1, 0.6, 0.2]), ("polynomial", [0.5, 1, 0.4, 0.2])],
)
def test_schedule_warms_up_and_then_falls_to_the_final_rate(schedule, expected):
    options = OptimizerOptions(warmup_epochs=2, lr_schedule=schedule, final_learning_rate=0.2)
    assert [rate_at(options, 1.0, done, 10) for done in (1, 2, 6, 10)] == pytest.approx(expected)


def test_warm_up_longer_than_a_short_run_still_reaches_the_rate():
    assert rate_at(OptimizerOptions(warmup_epochs=5), 1.0, 0.5, 1) == 1


def test_best_by_picks_by_its_figure_and_the_loss_breaks_ties():
    progress, options = Progress(0.1, 0.1), TrainingOptions(best_by="wer", average_best=2)
    verdicts = []
    for progress.epoch, (loss, wer) in enumerate([(9, 1.0), (8, 1.0), (10, 0.5), (7, 0.6), (np.nan, 0)], 1):
        verdicts.append(progress.judge(loss, options, wer)[0])
    assert (verdicts, progress.candidate_epochs) == ([True, True, True, False, False], [3, 4])


@pytest.fixture
def train(cli, tmp_path):
    sets = ("--train_files", make_csv(tmp_path / "t.csv", 8), "--dev_files", make_csv(tmp_path / "d.csv", 3, start=8))
    return lambda *flags: cli("train", *sets, "--checkpoint_dir", tmp_path / "run", *TINY, *flags)


@pytest.mark.parametrize(("loss_of_average", "wins"), [(1.0, True), (9.0, False)])
def test_average_of_the_best_epochs_is_used_only_if_it_is_better(train, tmp_path, monkeypatch, loss_of_average, wins):
    run, losses = tmp_path / "run", iter([5.0, 3.0, 6.0, 4.0, loss_of_average])
    real_init = Evaluation.__init__
    scripted = {}

    def pooled_gets_a_scripted_loss(self, file, *more, **named):
        real_init(self, file, *more, **named)
        scripted[id(self)] = next(losses) if file == "dev" else 0.0

    monkeypatch.setattr(Evaluation, "__init__", pooled_gets_a_scripted_loss)
    monkeypatch.setattr(Evaluation, "loss", property(lambda self: scripted[id(self)]))
    assert train("--epochs", 4, "--average_best", 2).code == 0
    second, fourth = (read_checkpoint(path).model.weights["lstm/kernel"] for path in sorted(run.glob("to_average*")))
    assert [(each["epochs"], each["best"]) for each in events(run, "average")] == [([2, 4], wins)]
    best = stored(run, "best").model
    np.testing.assert_allclose(best.weights["lstm/kernel"], (second + fourth) / 2 if wins else second, atol=1e-7)
    assert ("the average of epochs 2, 4" in best.description) == wins
    assert ("the average of the best epochs" in (run / "report.html").read_text()) == wins
    assert np.array_equal(stored(run).model.weights["lstm/kernel"], fourth)


@pytest.mark.slow
def test_changing_the_optimiser_or_the_choice_of_best_on_resuming_is_announced(train, tmp_path):
    train("--epochs", 1, "--lr_schedule", "polynomial", "--decay_power", 1)
    assert events(tmp_path / "run")[0]["learning_rate"] == pytest.approx(0.001 / 4)  # the second of two steps
    notices = train("--epochs", 1, "--optimizer", "novograd", "--best_by", "cer", "--lr_schedule", "constant").err
    assert "had another --optimizer" in notices
    assert "The --best_by is not the one" in notices
