"""A FunHash first layer at 1/64 of its weights, beside a dense network with as many parameters.

    python examples/mnist_fun_hash.py FOLDER

FOLDER holds the four gzipped IDX files of MNIST, by LeCun, Cortes and Burges.
"""

import argparse
import gzip
import math
from pathlib import Path

import torch
from torch import Tensor, nn

import manyhot as mh

PIXELS, HIDDEN, CLASSES, COMPRESSION, BATCH = 784, 512, 10, 64, 128


def read_split(folder: Path, prefix: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        content = bytearray(gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, PIXELS) / 255, read("labels-idx1", 8).long()


def count_parameters(model: nn.Module) -> int:
    return sum(x.numel() for x in model.parameters())


def networks() -> dict[str, nn.Module]:
    first = mh.nn.FunHashLinear(HIDDEN, PIXELS * HIDDEN // COMPRESSION)
    hashed = nn.Sequential(first, nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    # Rounded up, in the dense network's favour.
    width = math.ceil((count_parameters(hashed) - CLASSES) / (PIXELS + 1 + CLASSES))
    dense = nn.Sequential(nn.Linear(PIXELS, width), nn.ReLU(), nn.Linear(width, CLASSES))
    return {"hashed": hashed, "dense": dense}


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    steps = epochs * math.ceil(len(images) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    training, (images, labels) = (read_split(arguments.folder, x) for x in ("train", "t10k"))
    torch.manual_seed(0)
    for name, model in networks().items():
        train(model, *training, arguments.epochs)
        with torch.no_grad():
            accuracy = (model(images).argmax(1) == labels).float().mean()
        print(f"{name}: {count_parameters(model):,} parameters, test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
