"""How much does untranscribed speech add to a few minutes of transcripts?

The corpus is a folder with train.csv, dev.csv, test.csv and alphabet.txt. `--labelled` names the part of it that keeps
its transcripts, and the rest of `--unlabelled` is drafted. Both models are scored as a user gets them, each with its
own scorer, and greedily too. The true transcripts of the drafted clips serve only to score the drafts afterwards.
"""

import argparse
import json
import os
import shlex
import shutil
from pathlib import Path

import runs
from deepspeech_tf.checkpoints.runlog import read_run
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.inference.scoring import Evaluation, score_clip


def drafts_cer(drafts: Path, truth: Path) -> float:
    texts = {os.path.realpath(each.path): each.transcript for each in read_manifest(str(truth))}
    whole = [each for each in read_manifest(str(drafts), labelled=False) if not each.is_segment]
    clips = [score_clip(each.name, texts[os.path.realpath(each.path)], each.transcript, 0.0) for each in whole]
    return Evaluation(str(drafts), clips).cer


def rates(model: Path, clips: Path, results: Path, *flags: str) -> str:
    if not results.exists():
        words = ("--checkpoint_dir", model, "--test_files", clips, "--test_batch_size", 8, *flags)
        runs.command("evaluate", results.with_suffix(".log"), *words, "--test_output_file", results)
    scored = json.loads(results.read_text())
    return " | ".join(
        f"{sum(each[f'{unit}_distance'] for each in scored) / sum(each[f'{unit}_length'] for each in scored):.1%}"
        for unit in ("char", "word")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("run", type=Path, nargs="?", help="a finished run on --labelled, to copy in place of training")
    parser.add_argument("--labelled", default="train_10min.csv")
    parser.add_argument("--unlabelled", default="train.csv")
    parser.add_argument("--flags", default="--config pretrained", help="of `train`")
    parser.add_argument("--dev_only", action="store_true", help="leave the test set alone, while settings are open")
    parser.add_argument("--work", type=Path, default=runs.ROOT / "benchmarks" / "work" / "self_training")
    args = parser.parse_args()

    corpus, folder = args.corpus, args.work / "run"
    if args.run and not folder.exists():
        shutil.copytree(args.run, folder)
    if not (args.work / "done").exists():
        runs.command(
            *("train", args.work / "train.log", *shlex.split(args.flags), "--checkpoint_dir", folder),
            *("--train_files", corpus / args.labelled, "--unlabelled_files", corpus / args.unlabelled),
            *("--dev_files", corpus / "dev.csv", "--alphabet_config_path", corpus / "alphabet.txt"),
        )
        (args.work / "done").touch()
    outcome = read_run(folder).events("self_training")[-1]
    print(f"{runs.describe_cpu()}\n\n{outcome['note']}")
    if "round" not in outcome:
        return
    made = folder / outcome["round"]
    print(f"The drafts' own CER is {drafts_cer(made / 'drafts.csv', corpus / args.unlabelled):.1%}.")
    if not args.dev_only:
        print("\n| Model | Test CER | Test WER | Greedy CER | Greedy WER |\n" + "|---" * 5 + "|")
        for name in ("first-model", "with-drafts"):
            own = rates(made / name, corpus / "test.csv", args.work / f"{name}.json")
            greedy = rates(made / name, corpus / "test.csv", args.work / f"{name}-greedy.json", "--greedy")
            print(f"| {name} | {own} | {greedy} |")


if __name__ == "__main__":
    main()
