"""Opening one split of a ``datasets`` set."""

import os
from pathlib import Path
from typing import Any

from data_modules.sources.hub.image_folders import ImageFolder
from td_core.checks import one_of


def load_split(
    given: Any, split: str, name: str | None, revision: str | None
) -> tuple[Any, tuple[str, ...]]:
    """The split as a ``datasets.Dataset``, and notes on how it was found."""
    import datasets

    if isinstance(given, datasets.Dataset):
        return given, ()
    if isinstance(given, datasets.DatasetDict):
        one_of("split", split, given)
        return given[split], ()
    path, files = str(given).removeprefix("hf://datasets/"), None
    local = Path(path).expanduser()
    if local.is_file():
        path, files = str(local.absolute().parent), local.name
    elif local.is_dir():
        path = str(local.absolute())
        if _was_saved_to_disk(local):
            saved = datasets.load_from_disk(path)
            saved = saved if isinstance(saved, dict) else {"train": saved}
            one_of("split", split, saved)
            return saved[split], ()
    elif local.is_absolute() or path.startswith(".") or len(local.parts) > 2:
        raise FileNotFoundError(f"There is no file or folder {local}. Check the path.")
    if "HF_UPDATE_DOWNLOAD_COUNTS" not in os.environ:
        # Otherwise it reports each load to its makers, even that of a local folder.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        if local.is_dir() and not name and (folder := ImageFolder.at(Path(path))):
            return folder.load(split)
        data = datasets.load_dataset(path, name, split=split, data_files=files, revision=revision)
        return data, ()
    except (OSError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(
            f"Could not open split {split!r} of {given}: "
            f"{error.__cause__ or error} Check path, split and name."
        ) from None


def _was_saved_to_disk(folder: Path) -> bool:
    one = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return one or (folder / "dataset_dict.json").is_file()
