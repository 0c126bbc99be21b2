"""hf://OWNER/NAME[@REVISION] -> a folder in Hugging Face's cache. What is there already needs no network."""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from deepspeech_tf import console
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

# In order of preference. An index lists the shards of a large model.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SMALL_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "vocab.json",
    "tokenizer_config.json",
    "README.md",
)
_ADDRESS = re.compile(r"hf://?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+?))?/?")
_MEGABYTE = 10**6
_CHUNK_BYTES = _MEGABYTE  # the progress bar counts these


def is_address(path: str | Path) -> bool:
    return str(path).startswith("hf:/")  # `Path` drops the second slash


def parse(address: str | Path) -> tuple[str, str]:
    """The repository and the revision."""
    if not (match := _ADDRESS.fullmatch(str(address))):
        raise UserError(f"{address} is not of the form hf://OWNER/NAME, as in hf://openai/whisper-base.")
    return match["repository"], match["revision"] or "main"


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether or not all are there. Empty if none is."""
    first = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    try:
        return [folder / Path(name).name for name in sorted(set(json.loads(first.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{first} is cut short or damaged. Download it again.") from None


def cached(address: str | Path, extra_files: Sequence[str] = ()) -> Path | None:
    """The model's folder, if all of it has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = parse(address)
    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = weight_files(folder)
    return folder if needed and all(path.is_file() for path in (*needed, *map(folder.joinpath, extra_files))) else None


def fetch_description(address: str | Path) -> tuple[Path, dict[str, Any]]:
    """Download all but the weights. Returns the folder, and the hub's record of each file of the repository."""
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    repository, revision = parse(address)
    with _failures_explained(repository), disable_progress_bars():
        listed = HfApi().model_info(repository, revision=revision, files_metadata=True).siblings or []
        records = {each.rfilename: each for each in listed}
        if "config.json" not in records:
            raise UserError(f"hf://{repository} has no config.json, so it is not in the format of Transformers.")
        wanted = [name for name in (*_SMALL_FILES, *WEIGHT_FILES[1::2]) if name in records]
        paths = [hf_hub_download(repository, name, revision=revision) for name in wanted]
    return Path(paths[0]).parent, records


def fetch_weights(address: str | Path, folder: Path, records: dict[str, Any], extra_files: Sequence[str] = ()) -> None:
    """Takes what `fetch_description` returns."""
    repository, _ = parse(address)
    first = next((name for name in WEIGHT_FILES if name in records), None)
    if first is None:
        raise UserError(f"hf://{repository} has neither model.safetensors nor pytorch_model.bin. Use another model.")
    names = [path.name for path in weight_files(folder)] if first.endswith(".json") else [first]
    if absent := [name for name in (*names, *extra_files) if name not in records]:
        raise UserError(f"hf://{repository} has no {absent[0]}.")
    for name in (*extra_files, *names):
        if not (folder / name).is_file():
            with _failures_explained(repository):
                _download(repository, folder / name)


def _download(repository: str, target: Path) -> None:
    """Goes on from where an earlier try stopped. The hub's own client starts again from nothing."""
    import filelock
    from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url = hf_hub_url(repository, target.name, revision=target.parent.name)
    record, partial = get_hf_file_metadata(url), target.with_name(f".{target.name}.partial")
    size = record.size or 0
    with filelock.FileLock(f"{partial}.lock"):
        if target.is_file():  # another process was quicker
            return
        done = partial.stat().st_size if partial.exists() else 0
        if (free := shutil.disk_usage(target.parent).free) < size - done:
            raise UserError(
                f"hf://{repository} takes {size / _MEGABYTE:,.0f} MB, and {target.parent} has {free / _MEGABYTE:,.0f} "
                "MB free. Free some space, or set HF_HOME to a folder on another disk."
            )
        resumed = f", going on from {done / _MEGABYTE:,.0f} MB" if done else ""
        log.info("Downloading %s of hf://%s: %s MB%s.", target.name, repository, f"{size / _MEGABYTE:,.0f}", resumed)
        if done < size or not size:
            headers = {**build_hf_headers(), "Range": f"bytes={done}-", "Accept-Encoding": "identity"}
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
                hf_raise_for_status(response)
                done = done if response.status_code == 206 else 0  # a server need not heed the range
                with partial.open("ab" if done else "wb") as file:
                    chunks, total = response.iter_bytes(_CHUNK_BYTES), (size - done) // _MEGABYTE + 1
                    file.writelines(console.progress(chunks, f"Downloading {target.name}", total, "MB"))
        with partial.open("rb") as file:
            # The tag of a large file is its SHA-256.
            is_damaged = len(record.etag or "") == 64 and hashlib.file_digest(file, "sha256").hexdigest() != record.etag
        if is_damaged or (size and partial.stat().st_size != size):
            partial.unlink()
            raise UserError(f"{target.name} of hf://{repository} arrived damaged. Run the command again.")
        partial.replace(target)


@contextlib.contextmanager
def _failures_explained(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        raise UserError(f"hf://{repository} has no such revision. Check what follows the @.") from None
    except (errors.RepositoryNotFoundError, errors.HfHubHTTPError) as error:
        if error.response.status_code >= 500:
            raise UserError(f"The hub failed to serve hf://{repository}. Try again later.") from None
        raise UserError(
            f"hf://{repository} does not exist, or is not open to you (HTTP {error.response.status_code}). Check the "
            "name. For a gated or private model, accept its terms on huggingface.co and run `hf auth login`."
        ) from None
    except UserError:
        raise
    except Exception as error:  # the HTTP client has many kinds of its own
        if isinstance(error, OSError) and error.filename:
            raise
        raise UserError(
            f"hf://{repository} cannot be downloaded ({error}). Check the connection and run the command again: it "
            f"goes on where it stopped. Or download the model elsewhere, and name its folder.{_downloaded_already()}"
        ) from None


def _downloaded_already() -> str:
    """A sentence that names the speech models in Hugging Face's cache, if there are any."""
    from huggingface_hub import constants

    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*"))
    addresses = ("hf://" + "/".join(each.name.split("--")[1:]) for each in folders)
    found = [each for each in addresses if cached(each, ["preprocessor_config.json"])]
    return f" These need no download: {', '.join(found)}." if found else ""
