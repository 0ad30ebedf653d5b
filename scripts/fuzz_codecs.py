"""Mutate valid bodies and headers, and report any that crash a decoder or take long.

Usage: python scripts/fuzz_codecs.py [SECONDS] [SEED]
"""

import io
import random
import sys
import time
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
from PIL import Image

from sageserve.backends.interface import ModelSetup
from sageserve.backends.pytorch.backend import PyTorchBackend
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, NotAcceptable, UnsupportedMediaType

SLOW_SECONDS = 1.0
TOKENS = [
    *rb'[ ] { } " , ; . - # \ \u 0 -1 1e999 NaN null true 99999999999999999999'.split(),
    *b"( ) (0, 999999999, '|O' '<U2' '>f2' '|V0' True coo csc 9007199254740993".split(),
    *b"*/* ;q= ;q=0 ;charset=cp1252 \0 \xff\xff\xff\xff \xef\xbb\xbf \xff\xfe".split(),
    *(b"\n", b"\r", b"\t", b" "),
]


def saved(save: Callable[[io.BytesIO], object]) -> bytes:
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def samples() -> dict[str, list[bytes]]:
    matrix = np.arange(6.0).reshape(2, 3)
    arrays = (matrix, matrix.T.astype(">i4"), np.array(["ab", "c"]), np.array([{}]), matrix[:0])
    sparse = (scipy.sparse.csr_matrix(matrix), scipy.sparse.coo_matrix(matrix))
    image = Image.linear_gradient("L").resize((8, 6))
    exif = Image.Exif()
    exif[0x0112] = 6
    return {
        "application/json": [b"[[1,2.5],[3,NaN]]", b'{"input": [[1,2]], "b": ["\\u00e9", null]}'],
        "application/jsonlines": [b"[1,2]\n[3,4]\n", b'{"input": [1,2]}\r\n{"input": [3,4]}'],
        "text/csv": [b"1,2\n3,4", b'Title\n\na;b;\n"1,5";1.002,5;\n3;NA;\n', b"# a\n1\t2\r\n"],
        "application/x-npy": [saved(partial(np.save, arr=array)) for array in arrays],
        "application/x-npz": [
            saved(partial(np.savez_compressed, input=matrix)),
            saved(lambda file: np.savez(file, matrix, matrix)),
            *(saved(partial(scipy.sparse.save_npz, matrix=item)) for item in sparse),
        ],
        "image/png": [
            saved(partial(image.convert(mode).save, format="PNG", exif=exif))
            for mode in ("RGBA", "P", "I;16")
        ],
        "image/jpeg": [
            saved(partial(image.convert("RGB").save, format="JPEG", exif=exif, progressive=flag))
            for flag in (False, True)
        ],
        "header": [b'text/csv; charset="utf-8"', b"text/*;q=0.5, application/x-npy, */*;q=0"],
    }


def mutate(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.choice((1, 1, 2, 4))):
        start = rng.randint(0, len(data))
        end = start + rng.choice((0, 1, 1, 2, 8))
        token = rng.choice(TOKENS)
        if rng.random() < 0.02:  # Long runs show up work that grows faster than the body.
            token = (data[start:end] or token) * 20_000
        elif rng.random() < 0.4:
            token = rng.randbytes(end - start)
        elif rng.random() < 0.4:
            end = start + len(token)  # Keeps the offsets of a binary format.
        data = data[:start] + token + data[end:]
    return data if rng.random() < 0.9 else data[: rng.randint(0, len(data))]


def mutate_member(data: bytes, rng: random.Random) -> bytes:
    """Damage one array of an NPZ and zip it again, so that the checksums pass."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file, "w") as target:
        victim = rng.choice(source.namelist())
        for name in source.namelist():
            member = source.read(name)
            keep = rng.choice((0, 128))  # The header's length.
            damaged = member[:keep] + mutate(member[keep:], rng)
            target.writestr(name, damaged if name == victim else member)
    return file.getvalue()


def readers() -> list[PyTorchBackend]:
    """Make a backend for each way that a decoded body can go."""
    result = []
    for model, default_predict, options in (
        (torch.nn.Linear(2, 2), True, Settings()),
        (torch.nn.Linear(2, 2), True, Settings(input_dtype="int32", batch_transform=True)),
        (torch.nn.Embedding(2, 2), True, Settings()),
        (lambda data: data, True, Settings(max_image_pixels=10**6)),
        (None, False, Settings(max_image_pixels=10**6)),
    ):
        hooks = ["model_fn"] if default_predict else ["model_fn", "predict_fn"]
        result.append(PyTorchBackend(ModelSetup(Path(), options, hooks=hooks), model))
    return result


def read(backend: PyTorchBackend, kind: str, data: bytes) -> None:
    if kind == "header":
        backend.write([1], data.decode("latin-1"))
        backend.read(b"1", data.decode("latin-1"))
    else:
        backend.read(bytearray(data), kind)


def main(seconds: int = 60, seed: int = 0) -> int:
    rng, corpus, backends = random.Random(seed), samples(), readers()
    warnings.simplefilter("error")
    outcomes: Counter[str] = Counter()
    finds: dict[str, bytes] = {}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        kind = rng.choice(list(corpus))
        inside = kind == "application/x-npz" and rng.random() < 0.5
        data = (mutate_member if inside else mutate)(rng.choice(corpus[kind]), rng)
        started = time.process_time()
        try:
            read(rng.choice(backends), kind, data)
            outcomes["read"] += 1
        except (BadRequest, NotAcceptable, UnsupportedMediaType):
            outcomes["refused"] += 1
        except Exception as error:
            finds.setdefault(f"{kind}: {error!r:.100}", data)
        if time.process_time() - started > SLOW_SECONDS:
            finds.setdefault(f"{kind}: slow on {len(data)} bytes", data)
    for problem, data in finds.items():
        print(f"{problem}\n    {data[:400]!r}")
    print(f"{outcomes['read']} read, {outcomes['refused']} refused, {len(finds)} problems")
    return 1 if finds else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
