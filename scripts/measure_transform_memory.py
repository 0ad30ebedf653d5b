"""Peak memory of `sageserve transform`, for inputs of the given sizes in MB."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

COLUMNS = 64
JOIN = ["--input-filter", "$[1:]", "--join-source", "Input", "--output-filter", "$[0,-1]"]


def write_rows(file: Path, size: int, has_ids: bool) -> int:
    cells = [",".join(f"{n:.6f}" for n in row) for row in torch.randn(1000, COLUMNS).tolist()]
    rows = written = 0
    with file.open("w") as out:
        while written < size:
            line = cells[rows % len(cells)]
            written += out.write(f"{rows},{line}\n" if has_ids else f"{line}\n")
            rows += 1
    return rows


def peaks(*arguments: str | Path) -> tuple[int, int]:
    """Run the command, and return the peak sampled PSS of it alone and of all its processes."""
    command = [Path(sys.executable).with_name("sageserve"), "transform", *arguments]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    own = total = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            sizes = [p.memory_full_info().pss for p in (process, *process.children(recursive=True))]
            own, total = max(own, sizes[0]), max(total, sum(sizes))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"The command exited with {process.returncode}.")
    return own, total


def main(sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as temp:
        model, data, out = (Path(temp, name) for name in ("model", "rows.csv", "out"))
        model.mkdir()
        torch.jit.script(torch.nn.Linear(COLUMNS, 3)).save(str(model / "model.pt"))
        for name, options in (("plain", []), ("joined", JOIN)):
            for megabytes in sizes:
                rows = write_rows(data, megabytes * 10**6, has_ids=bool(options))
                own, total = peaks(model, data, "--output", out, "--workers", "2", *options)
                with (out / "rows.csv.out").open() as results:
                    if sum(1 for _ in results) != rows:
                        sys.exit("The output does not have a line for each row.")
                print(f"{name}, {megabytes} MB: {own / 1e6:.0f} MB, {total / 1e6:.0f} MB in all")


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [100, 1000])
