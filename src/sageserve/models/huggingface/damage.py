"""Naming the damaged file behind a Hugging Face model's failed load.

The files are examined only after a failure, so a sound load pays nothing, and a damaged file that
it does not read cannot stop it. The few whose damage transformers ignores are checked before.
"""

import contextlib
import os
import pickletools
import re
import traceback
import zipfile
from collections.abc import Iterator
from pathlib import Path

from sageserve.errors import ModelError, OutOfResources, SageserveError, text_of
from sageserve.logs.loggers import log
from sageserve.models.files import entries, name_some, present, read_json
from sageserve.models.formats import describe_foreign_weights
from sageserve.models.huggingface.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    MODEL_WEIGHTS,
    MODULES,
    PROCESSOR_FILES,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    WHOLE_TOKENIZER,
)
from sageserve.models.huggingface.pretrained import Pretrained
from sageserve.models.huggingface.weight_files import only_onnx_weights, shards_of
from sageserve.models.integrity import (
    COPY_AGAIN,
    describe_corruption,
    describe_damage,
    refuse_damaged,
)

_SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
_SHARD = re.compile(r"-\d+-of-\d+\.(safetensors|bin)")
_PICKLES_BEFORE_TENSORS = 5  # The format that torch wrote before 1.6 starts with so many pickles.


@contextlib.contextmanager
def naming_damage(found: Pretrained) -> Iterator[None]:
    """Run a model's load, and raise a `ModelError` that names any damaged file that it needs."""
    _refuse_ignored_damage(found)
    try:
        yield
    except (OutOfResources, MemoryError):
        raise
    except Exception as error:
        # A loader wraps the library's error in advice, which the damage makes pointless.
        cause = (error.__cause__ or error) if isinstance(error, SageserveError) else error
        damage = next(filter(None, _examine(found, cause)), None)
        if damage is None or damage in text_of(error):
            raise
        text = " ".join(text_of(cause).split())
        details = f"The load failed with {type(cause).__name__}: {text:.500}"
        raise ModelError(damage, details) from None


def _refuse_ignored_damage(found: Pretrained) -> None:
    """Refuse the damage that transformers would pass over, and then answer differently."""
    settings = present(found.model, ADAPTER_CONFIG, *_SENTENCE_SETTINGS)
    settings += present(found.tokenizer, "tokenizer_config.json", "chat_template.jinja")
    for path in settings:
        if not os.path.isfile(path):  # The libraries take a broken link for a file left out.
            refuse_damaged(path)
    config = read_json(found.model / CONFIG)
    if any(str(name).endswith(_GENERATORS) for name in config.get("architectures") or ()):
        for path in present(found.model, "generation_config.json"):
            refuse_damaged(path)
    if found.tokenizer and not os.path.isfile(found.tokenizer / WHOLE_TOKENIZER):
        _check_vocabulary(found.tokenizer, config.get("vocab_size"))


def _check_vocabulary(folder: Path, vocab_size: object) -> None:
    """Check the files that a tokenizer is built from when it has no tokenizer.json."""
    if lists := present(folder, "vocab.txt", "merges.txt"):
        for path in lists:
            refuse_damaged(path)  # Any text passes for a list of tokens.
            _warn_if_cut(path, vocab_size)
        return
    # A SentencePiece model still parses if it is empty, or is cut between two pieces. Other formats
    # use the same names, and are told by their first byte.
    for path in present(folder, *VOCABULARIES):
        is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
        if path.suffix != ".json" and is_readable and path.read_bytes()[:1] in (b"", b"\n"):
            refuse_damaged(path)


def _warn_if_cut(path: Path, vocab_size: object) -> None:
    """Warn of a list of tokens that seems cut short. A model may also have unused embeddings."""
    content = path.read_bytes()
    lines = content.count(b"\n") + 1
    if isinstance(vocab_size, int) and lines < 0.9 * vocab_size and not content.endswith(b"\n"):
        log.warning(
            "%s seems cut short: it ends within line %d, and the model has %d tokens. %s",
            path,
            lines,
            vocab_size,
            COPY_AGAIN,
        )


def _examine(found: Pretrained, cause: BaseException) -> Iterator[str | None]:
    """Yield what is wrong with each file that the load reads, or None for a sound one."""
    for folder in filter(None, (found.model, found.base)):
        yield from map(describe_damage, present(folder, CONFIG, ADAPTER_CONFIG))
        is_adapter = bool(present(folder, ADAPTER_CONFIG))
        if is_adapter:
            yield from _examine_weights(folder, ADAPTER_WEIGHTS, cause)
        elif not present(folder, CONFIG):
            yield describe_damage(folder / CONFIG)
        if not is_adapter and (onnx := only_onnx_weights(folder)):
            yield describe_damage(onnx)
        elif not is_adapter or present(folder, *MODEL_WEIGHTS):
            named = read_json(folder / CONFIG).get("transformers_weights")
            yield from _examine_weights(folder, (str(named),) if named else MODEL_WEIGHTS, cause)
    yield from _examine_modules(found.model, cause)
    yield from map(describe_damage, present(found.processor, *PROCESSOR_FILES))
    whole = present(found.tokenizer, WHOLE_TOKENIZER)
    yield from map(describe_damage, whole + present(found.tokenizer, *TOKENIZER_SETTINGS))
    # Few tokenizers read a vocabulary beside tokenizer.json, so only the error can implicate one.
    for path in present(found.tokenizer, *VOCABULARIES):
        if not whole or path.name in text_of(cause) or "sentencepiece" in text_of(cause).lower():
            yield describe_damage(path)


def _examine_weights(
    folder: Path, names: tuple[str, ...], cause: BaseException
) -> Iterator[str | None]:
    candidates = present(folder, *names)
    if not candidates:
        yield _describe_no_weights(folder, names)
        return
    chosen = next(filter(os.path.isfile, candidates), candidates[0])
    yield describe_damage(chosen)
    files = [chosen]
    if chosen.suffix == ".json":
        files = shards_of(chosen)
        if not files:
            yield f"{chosen} has no weight_map, which lists the shards. {COPY_AGAIN}"
            return
        if missing := [file for file in files if not os.path.lexists(file)]:
            yield (
                f"{chosen} names {len(files)} shards, of which these are missing: "
                f"{name_some(missing, folder)}. Copy or download the whole model again."
            )
        yield from map(describe_damage, files)
    yield from _examine_pickles([file for file in files if file.suffix == ".bin"], cause)


def _examine_pickles(files: list[Path], cause: BaseException) -> Iterator[str | None]:
    """Look for the damage that only `torch.load` meets, if the failure came from there."""
    # The context counts even if it is suppressed, as it is when a loader unwraps an error.
    errors = filter(None, (cause, cause.__context__))
    report = "".join(line for error in errors for line in traceback.format_exception(error))
    if os.path.join("torch", "serialization.py") not in report:
        return
    suspects = [file for file in files if file.name in report] or files
    yield from map(describe_corruption, filter(zipfile.is_zipfile, suspects))
    # The format that torch wrote before 1.6 has no checksums, and does not state its size.
    older = [file for file in suspects if not zipfile.is_zipfile(file)]
    if cut := [file for file in older if "unexpected EOF" in report or _ends_within_pickles(file)]:
        yield f"{' or '.join(map(str, cut))} is cut short or corrupt. {COPY_AGAIN}"


def _ends_within_pickles(path: Path) -> bool:
    """Step through the pickles that come before the tensors' bytes, without running them."""
    with path.open("rb") as file:
        try:
            for _ in range(_PICKLES_BEFORE_TENSORS):
                list(pickletools.genops(file))
        except ValueError:
            return True
    return False


def _describe_no_weights(folder: Path, names: tuple[str, ...]) -> str | None:
    files = entries(folder)
    if shards := [path for path in files if _SHARD.search(path.name)]:
        whole = "pytorch_model.bin" if shards[0].suffix == ".bin" else "model.safetensors"
        index = f"{whole}.index.json"
        return f"{folder} has shards such as {shards[0].name}, but not their {index}. {COPY_AGAIN}"
    for name in names:
        if present(folder, f"{name}.dvc"):
            return describe_damage(folder / name)
    wanted = " or ".join(name for name in names if not name.endswith(".json"))
    return describe_foreign_weights(folder) or (
        f"{folder} has no weights: it needs {wanted}, and holds "
        f"{name_some(files, folder) or 'nothing'}. Copy all that save_pretrained wrote, or load "
        "the model with a model_fn in code/inference.py."
    )


def _examine_modules(folder: Path, cause: BaseException) -> Iterator[str | None]:
    """Examine the layers that sentence-transformers keeps in folders of their own."""
    yield from map(describe_damage, present(folder, MODULES, *_SENTENCE_SETTINGS))
    for module in read_json(folder / MODULES, list):
        kind = str(module.get("type")) if isinstance(module, dict) else ""
        if kind.endswith((".Pooling", ".Dense")):
            place = folder / str(module.get("path"))
            yield describe_damage(place / CONFIG)
            if kind.endswith(".Dense"):
                yield from _examine_weights(place, MODEL_WEIGHTS, cause)
