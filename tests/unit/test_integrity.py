"""What is said of a damaged file. The sound files come from the libraries that write them."""

import gzip
import io
import os
import subprocess
import sys

import pytest
import safetensors.torch
import sentencepiece
import torch

from sageserve.models.integrity import describe_damage

WEIGHTS = {"weight": torch.arange(600.0)}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 9\n"


def saved_by_torch(**options):
    file = io.BytesIO()
    torch.save(WEIGHTS, file, **options)
    return file.getvalue()


def trained_sentencepiece():
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a good film", "a bad film"]),
        model_writer=file,
        model_type="char",
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return file.getvalue()


SOUND = {
    "model.safetensors": safetensors.torch.save(WEIGHTS, {"format": "pt"}),
    "pytorch_model.bin": saved_by_torch(),
    "model.pt2": saved_by_torch(),
    "tokenizer.json": '{"vocab": {"très": 1, "bien": 2}}'.encode(),
    "spiece.model": trained_sentencepiece(),
}


def damage_of(path, content):
    path.write_bytes(content)
    return describe_damage(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *SOUND.items(),
        ("older.bin", saved_by_torch(_use_new_zipfile_serialization=False)),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n"),
        ("vocab.txt", b"<s>\n<pad>\n<html>\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_file_passes(tmp_path, name, content):
    assert damage_of(tmp_path / name, content) is None


@pytest.mark.parametrize("name", SOUND)
def test_whatever_stands_in_for_a_file_is_named(tmp_path, name):
    for content, what in [
        (b"", "is empty"),
        (LFS, "git lfs pull"),
        (LFS.replace(b"\n", b"\r\n"), "git lfs pull"),
        (b"# xet version 0\nfilesize = 9\n", "Xet pointer"),
        (b"/annex/objects/SHA256E-s9--aa.bin\n", "git annex get"),
        (b"../../blobs/" + b"a" * 64, "link into a Hub cache"),
        (b"\n<!DOCTYPE html>\n<html>", "HTML or XML page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied', "HTML or XML page"),
        (b"Entry not found", "the text 'Entry not found'"),
        (bytes(2000), "nothing but zeros"),
        (gzip.compress(SOUND[name], mtime=0), "gzip"),
    ]:
        damage = damage_of(tmp_path / name, content)
        assert damage.startswith(str(tmp_path / name))
        assert what in damage


@pytest.mark.parametrize("name", SOUND)
def test_a_cut_is_found_anywhere(tmp_path, name):
    content = SOUND[name]
    for size in (3, 20, len(content) // 2, len(content) - 1):
        assert "cut short" in damage_of(tmp_path / name, content[:size])


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("a.safetensors", SOUND["model.safetensors"] + b"\n", "too long"),
        ("a.safetensors", SOUND["model.safetensors"].replace(b"offsets", b"offsetz"), "header"),
        ("a.safetensors", SOUND["pytorch_model.bin"], "zip file"),
        ("a.safetensors", b"GGUF\x03\0\0\0", "GGUF"),
        ("a.bin", SOUND["model.safetensors"], "holds safetensors"),
        ("a.json", b'{"a": 1,\n}', "line 2"),
        ("a.json", "{}".encode("utf-8-sig"), "BOM"),
        ("a.json", "{}".encode("utf-16"), "UTF-16"),
        ("a.json", '{"très": 1}'.encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_faults(tmp_path, name, content, what):
    assert what in damage_of(tmp_path / name, content)


def test_what_is_not_a_file(tmp_path):
    (tmp_path / "link").symlink_to("../../blobs/a1")
    (tmp_path / "annexed").symlink_to("../.git/annex/objects/a/b")
    (tmp_path / "tracked.dvc").touch()
    os.mkfifo(tmp_path / "pipe")
    assert "broken link to ../../blobs/a1" in describe_damage(tmp_path / "link")
    assert "git annex get" in describe_damage(tmp_path / "annexed")
    assert "dvc pull" in describe_damage(tmp_path / "tracked")
    assert "a pipe" in describe_damage(tmp_path / "pipe")
    assert "is missing" in describe_damage(tmp_path / "absent")


def test_an_unreadable_file(tmp_path):
    (tmp_path / "model.bin").write_bytes(SOUND["pytorch_model.bin"])
    (tmp_path / "model.bin").chmod(0)
    code = (
        "import os, pathlib; from sageserve.models.integrity import describe_damage\n"
        "os.getuid() or os.setuid(65534)\n"  # Root may read any file.
        "print(describe_damage(pathlib.Path('model.bin')))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.startswith("model.bin cannot be read: Permission denied")
