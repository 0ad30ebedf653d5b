"""Train a classifier that names the shape of a noisy wave from 16 samples of one period.

Usage: python train.py [OUTPUT]
"""

import math
import shutil
import sys
import warnings
from pathlib import Path

import torch

MODEL = Path(__file__).resolve().with_name("model")
SAMPLES = 16


def make_waves(count):
    """Waves of random phase and height, and their labels in the order of the script's SHAPES."""
    phase = (torch.arange(SAMPLES) / SAMPLES + torch.rand(count, 1)) % 1
    sine = torch.sin(2 * math.pi * phase)
    shapes = torch.stack([sine, sine.sign(), 2 * phase - 1])
    labels = torch.randint(len(shapes), (count,))
    waves = shapes[labels, torch.arange(count)] * (0.5 + torch.rand(count, 1))
    return waves + 0.1 * torch.randn_like(waves), labels


def train():
    network = torch.nn.Sequential(
        torch.nn.Linear(SAMPLES, 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, 3),
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(600):
        waves, labels = make_waves(256)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(waves), labels).backward()
        optimizer.step()
    return network.eval()


def main(output):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # A network this small only loses time to more threads.
    network = train()
    waves, labels = make_waves(10_000)
    accuracy = (network(waves).argmax(dim=1) == labels).float().mean().item()

    if output != MODEL:
        shutil.copytree(MODEL / "code", output / "code", dirs_exist_ok=True)
    warnings.filterwarnings("ignore", message=".*torch.jit")  # torch calls TorchScript deprecated.
    torch.jit.script(network).save(str(output / "model.pt"))
    print(f"Wrote {output / 'model.pt'}, which names {accuracy:.1%} of unseen waves rightly.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else MODEL)
