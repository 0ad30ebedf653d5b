"""Showing transformers one folder, when a model's parts lie in several.

A pipeline reads its config, weights, tokenizer and processors from one path. An MLflow model keeps
them apart, and an adapter brings some and takes the rest from its base.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sageserve.errors import SageserveError
from sageserve.models.files import entries
from sageserve.models.huggingface.pretrained import (
    CONFIG,
    TOKENIZER_FILES,
    VOCABULARIES,
    Pretrained,
)
from sageserve.models.huggingface.weight_files import ADAPTER_WEIGHTS, MODEL_WEIGHTS

Files = dict[str, Path]  # A model's files and folders, by the names that transformers looks for.

_TOKENIZER_EXTRAS = ("special_tokens_map.json", "added_tokens.json")


def files_of(found: Pretrained) -> Files:
    """Return what a model's own folder holds, with its tokenizer and its processor."""
    files: Files = {}
    for folder in filter(None, (found.processor, found.tokenizer)):
        files |= {path.name: path for path in entries(folder) if path.name not in MODEL_WEIGHTS}
    return files | {path.name: path for path in entries(found.model)}


def overlay(base: Files, own: Files) -> Files:
    """Put an adapter's files over its base's. Two vocabularies' files are never mixed."""
    has_vocabulary = not own.keys().isdisjoint(("tokenizer.json", *VOCABULARIES))
    replaced = (*TOKENIZER_FILES, *_TOKENIZER_EXTRAS) if has_vocabulary else ()
    kept = {name: path for name, path in base.items() if name not in replaced}
    return kept | {name: path for name, path in own.items() if name not in MODEL_WEIGHTS}


@contextlib.contextmanager
def linked_folder(
    files: Files, source: Path, config: dict[str, Any] | None = None
) -> Iterator[Path]:
    """Yield a temporary folder of links to `files`, which errors then call `source`.

    It holds no adapter, since transformers would apply that by itself.
    """
    hidden = ("adapter_config.json", *ADAPTER_WEIGHTS, *([CONFIG] if config else []))
    with tempfile.TemporaryDirectory(prefix="sageserve-") as temp:
        folder = Path(temp, "model")
        folder.mkdir()
        for name in files.keys() - hidden:
            (folder / name).symlink_to(files[name].absolute())
        if config:
            (folder / CONFIG).write_text(json.dumps(config))
        try:
            yield folder
        except SageserveError as error:
            error.reword(str(error).replace(str(folder), str(source)))
            raise
