"""Options of the training loop and its optimiser."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class OptimizerOptions:
    """Optimiser and schedule"""

    optimizer: str = option("adam", "The update rule.", choices=("adam", "adamw", "novograd", "muon"))
    learning_rate: float = option(
        0.001, "The highest rate. On resuming, a changed value beats the stored one.", above=0
    )
    force_initialize_learning_rate: bool = option(
        False, "Go back to --learning_rate even if it is unchanged, undoing any reductions."
    )
    beta1: float = option(0.9, "Decay of the mean gradient.", minimum=0, below=1)
    beta2: float = option(0.999, "Decay of the squared gradient.", minimum=0, below=1)
    epsilon: float = option(1e-8, "Keeps the division by the gradient's size finite.", above=0)
    weight_decay: float = option(0.01, "All but adam: pull of the weights towards zero, times the rate.", minimum=0)
    encoder_rate_factor: float = option(
        0.05, "A pretrained encoder's layers, if they train, do so at this multiple of the rate.", above=0
    )
    gradient_clip_norm: float = option(
        400.0, "Scale the gradient down to at most this global norm. 0: never.", minimum=0
    )
    warmup_epochs: float = option(0.0, "Raise the rate from zero over this many epochs of the run.", minimum=0)
    lr_schedule: str = option(
        "constant", "How the rate falls over the rest of the run.", choices=("constant", "cosine", "polynomial")
    )
    decay_power: float = option(2.0, "Power of the polynomial schedule. 1 is linear.", above=0)
    final_learning_rate: float = option(0.0, "Where the cosine or polynomial schedule ends.", minimum=0)


@dataclass(frozen=True)
class TrainingOptions:
    """Training"""

    epochs: int = option(75, "Epochs of this run. After a finished run, this many more.", minimum=0)
    train_hours: float = option(
        0.0, "Unless --epochs is given: as many as it takes to hear this many hours, from 20 to 150.", minimum=0
    )
    train_batch_size: int = option(
        1, "Clips in a training batch, on each device. auto: as many as fit in memory.", minimum=1, auto=True
    )
    train_batch_seconds: float = option(
        0.0, "Size batches by this many seconds of padded audio, not by clips. 0: by clips.", minimum=0
    )
    gradient_accumulation: int = option(1, "Batches whose gradients are summed for one update.", minimum=1)
    skip_batch_test: bool = option(False, "Do not try the heaviest batch before the first step.")
    dev_batch_size: int = option(1, "Clips in a validation batch.", minimum=1)
    best_by: str = option("loss", "The dev figure that picks the best checkpoint.", choices=("loss", "wer", "cer"))
    average_best: int = option(
        1, "At the end, average the N best epochs. If it does better on dev, that is the best checkpoint.", minimum=1
    )
    early_stop: bool = option(False, "Stop after --es_epochs epochs without progress in the dev loss.")
    es_epochs: int = option(25, "Patience of --early_stop, in epochs.", minimum=1)
    es_min_delta: float = option(0.05, "Smallest fall in the dev loss that counts as progress.", minimum=0)
    reduce_lr_on_plateau: bool = option(
        False, "After --plateau_epochs epochs without progress, go back to the best model at a lower rate."
    )
    plateau_epochs: int = option(10, "Patience of --reduce_lr_on_plateau, in epochs.", minimum=1)
    plateau_reduction: float = option(0.1, "Factor on the rate at each plateau.", above=0, maximum=1)
    random_seed: int = option(4568, "Seed of the first weights, the shuffle, dropout and augmentation.", minimum=0)
    time_phases_every: int = option(
        0, "Time forward, loss, backward and update on every Nth step, which slows it. 0: never.", minimum=0
    )
    summary_dir: str = option(
        "",
        "Folder for TensorBoard. Default: a folder for this run in $XDG_DATA_HOME/deepspeech/summaries.",
        path=True,
    )
