"""Finding the model file of a folder, or of a repository on the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

MODEL = "model.safetensors"
HUB = "hf://"


def model_file(path: str | os.PathLike[str]) -> Path:
    """The file that ``path`` means. Only a name that starts with ``hf://`` is downloaded."""
    if isinstance(path, str) and path.startswith(HUB):
        repository, _, revision = path.removeprefix(HUB).partition("@")
        return Path(hub().hf_hub_download(repository, MODEL, revision=revision or None))
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    if (path / MODEL).is_file():
        return path / MODEL
    if (path / "checkpoints").is_dir():
        hint = "Its fit was stopped, or is still running."
    elif inner := max(path.glob(f"*/{MODEL}"), key=os.path.getmtime, default=None):
        hint = f"Give one run, such as {inner.parent}."
    else:
        hint = "Give the folder of a finished fit, or one that save_pretrained wrote."
    raise FileNotFoundError(f"{path} holds no {MODEL}. {hint}")


def hub() -> Any:
    """``huggingface_hub``, which the core needs for repositories alone."""
    try:
        import huggingface_hub
    except ImportError:
        raise ImportError("A repository needs `pip install huggingface_hub`.") from None
    return huggingface_hub
