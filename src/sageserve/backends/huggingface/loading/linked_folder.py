"""Showing transformers one folder, when a model's parts lie in several.

A pipeline reads its config, weights, tokenizer and processors from one path. An MLflow model keeps
them apart, and an adapter brings some and takes the rest from its base.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sageserve.errors import SageserveError
from sageserve.models.files import entries
from sageserve.models.huggingface.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    MODEL_WEIGHTS,
    TOKENIZER_FILES,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    WHOLE_TOKENIZER,
)
from sageserve.models.huggingface.pretrained import Pretrained
from sageserve.protocol.spec import WORKSPACE_VARIABLE

Files = dict[str, Path]  # A model's files and folders, by the names that transformers looks for.


def files_of(found: Pretrained) -> Files:
    """Return what a model's own folder holds, with its tokenizer and its processor."""
    files: Files = {}
    for folder in filter(None, (found.processor, found.tokenizer)):
        files |= {path.name: path for path in entries(folder) if path.name not in MODEL_WEIGHTS}
    return files | {path.name: path for path in entries(found.model)}


def overlay(base: Files, own: Files) -> Files:
    """Put an adapter's files over its base's. Two vocabularies' files are never mixed."""
    has_vocabulary = not own.keys().isdisjoint((WHOLE_TOKENIZER, *VOCABULARIES))
    replaced = (*TOKENIZER_FILES, *TOKENIZER_SETTINGS) if has_vocabulary else ()
    kept = {name: path for name, path in base.items() if name not in replaced}
    return kept | {name: path for name, path in own.items() if name not in MODEL_WEIGHTS}


@contextlib.contextmanager
def linked_folder(
    files: Files, source: Path, config: dict[str, Any] | None = None
) -> Iterator[Path]:
    """Yield a temporary folder of links to `files`, which errors then call `source`.

    A `config` takes the place of config.json. The folder holds no adapter, since transformers would
    apply that by itself.
    """
    hidden = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *([CONFIG] if config else []))
    workspace = os.environ.get(WORKSPACE_VARIABLE)  # A worker may be killed within its load.
    with tempfile.TemporaryDirectory(prefix="sageserve-", dir=workspace) as temp:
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
