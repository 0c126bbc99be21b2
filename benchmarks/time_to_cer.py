"""How soon `train` reaches the dev CER that the method of Transformers' CTC example reaches in an hour.

    python benchmarks/time_to_cer.py mdw_mboshi --train train_1h.csv

The two run one after the other, on the same clips and cores, and decode greedily. Their encoders must be downloaded
already. Our time runs from the command, with an empty cache, to the end of the first epoch that does as well. Theirs
leaves out decoding the audio and scoring the dev set. A side that has finished is not run again.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import jiwer
import numpy as np

import peers
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.devices.machine import cpu_has_bfloat16
from deepspeech_tf.errors import UserError
from runs import as_flags, describe_cpu, script


def theirs(arguments: argparse.Namespace, folder: Path, log: Any) -> dict[str, Any]:
    python = peers.python_with("transformers", arguments.torch_python, sys.executable, arguments.work)
    texts = {}
    for role, name in {"train": arguments.train, "dev": "dev.csv"}.items():
        samples = list(read_manifest(str(arguments.corpus / name)))
        np.savez(folder / role, *(sample.read(peers.SAMPLE_RATE).samples for sample in samples))
        texts[role] = [sample.transcript for sample in samples]
    job = {name: getattr(arguments, name) for name in ("model", "minutes", "batch_size", "rate")}
    job["bfloat16"] = cpu_has_bfloat16()
    (folder / "job.json").write_text(json.dumps({**job, "transcripts": texts["train"]}))
    command = [python, peers.ROOT / "benchmarks/contenders/transformers_ctc.py", folder]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=log)
    if done.returncode:
        raise UserError(f"Transformers failed. See {log.name}.")
    figures = json.loads(done.stdout.splitlines()[-1])
    heard = [" ".join(text.split()) for text in figures.pop("heard")]
    return {**job, **figures, "dev_cer": jiwer.cer(texts["dev"], heard), "machine": describe_cpu()}


def ours(arguments: argparse.Namespace, goal: float, folder: Path, log: Any) -> dict[str, Any]:
    corpus, run = arguments.corpus, folder / "run"
    where = as_flags(
        train_files=corpus / arguments.train,
        dev_files=corpus / "dev.csv",
        alphabet_config_path=corpus / "alphabet.txt",
        checkpoint_dir=run,
        summary_dir=run,
        feature_cache=folder / "cache",
    )
    started, epochs = time.time(), list[dict[str, Any]]()
    command = script("train", "--device", "cpu", *shlex.split(arguments.flags), *where)
    with subprocess.Popen(command, stdout=log, stderr=log) as process:
        while process.poll() is None and all(epoch["dev_cer"] > goal for epoch in epochs):
            time.sleep(1)
            epochs = runlog.read_run(run).events("epoch") if (run / runlog.METRICS_FILE).exists() else []
        process.kill()
    if not epochs:
        raise UserError(f"train failed. See {log.name}.")
    curve = [((datetime.fromisoformat(each["time"]).timestamp() - started) / 60, each["dev_cer"]) for each in epochs]
    minutes = next((minutes for minutes, cer in curve if cer <= goal), None)
    return {"goal": goal, "minutes": minutes, "minutes_and_dev_cer": curve, "machine": describe_cpu()}


def run_benchmark(arguments: argparse.Namespace) -> None:
    path = arguments.work / f"time_to_cer-{arguments.corpus.resolve().name}-{Path(arguments.train).stem}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    their_name = f"{arguments.model}, {arguments.minutes:g} min, batch {arguments.batch_size}, rate {arguments.rate:g}"
    our_name = f"{arguments.flags}, against {their_name}"
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder, path.with_suffix(".log").open("a") as log:
        if their_name not in results:
            results[their_name] = theirs(arguments, Path(folder), log)
            path.write_text(json.dumps(results, indent=1))
        goal, steps = results[their_name]["dev_cer"], results[their_name]["steps"]
        print(f"Transformers ({their_name}): a dev CER of {goal:.1%} after {steps} steps.", flush=True)
        if arguments.only_theirs:
            return
        if our_name not in results:
            results[our_name] = ours(arguments, goal, Path(folder), log)
            path.write_text(json.dumps(results, indent=1))
    minutes = results[our_name]["minutes"]
    outcome = f"after {minutes:.1f} min, {minutes / arguments.minutes:.2f} of that time" if minutes else "never"
    print(f"deepspeech-tf ({arguments.flags}) does as well {outcome}. The figures are in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    peers.add_transformers_arguments(parser)
    parser.add_argument("--train", default="train.csv", help="within the corpus")
    parser.add_argument("--flags", default="--config pretrained", help="ours")
    parser.add_argument("--model", default="facebook/w2v-bert-2.0", help="theirs")
    parser.add_argument("--minutes", type=float, default=60, help="theirs")
    parser.add_argument("--batch_size", type=int, default=4, help="theirs")
    parser.add_argument("--rate", type=float, default=5e-5, help="their peak: Hugging Face's for w2v-BERT")
    parser.add_argument("--only_theirs", action="store_true")
    peers.run(run_benchmark, parser)


if __name__ == "__main__":
    main()
