"""The peer of `train.py --epochs 2`: LeNet-5 in PyTorch, with its data in memory.

`python benchmarks/torch_mnist.py MNIST SEED` prints the test accuracy.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

EPOCHS, BATCH = 2, 128


def read(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def content(name: str, header: int) -> torch.Tensor:
        packed = Path(sys.argv[1], f"{part}-{name}-ubyte.gz").read_bytes()
        return torch.tensor(np.frombuffer(gzip.decompress(packed), np.uint8, offset=header))

    images = content("images-idx3", 16).view(-1, 28, 28, 1).permute(0, 3, 1, 2)
    return images / 255, content("labels-idx1", 8).long()


torch.manual_seed(int(sys.argv[2]))
(images, labels), (test_images, test_labels) = read("train"), read("t10k")
model = nn.Sequential(
    nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(True), nn.MaxPool2d(2),
    nn.Conv2d(6, 16, 5), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(),
    nn.Linear(400, 120), nn.ReLU(True), nn.Linear(120, 84), nn.ReLU(True), nn.Linear(84, 10),
).to(memory_format=torch.channels_last)  # fmt: skip
for weight in model.parameters():
    nn.init.kaiming_normal_(weight) if weight.ndim > 1 else nn.init.zeros_(weight)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, 0.015, EPOCHS * -(-len(images) // BATCH), cycle_momentum=False
)
for _ in range(EPOCHS):
    for rows in torch.randperm(len(images)).split(BATCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(images[rows]), labels[rows], label_smoothing=0.1
        ).backward()
        optimizer.step()
        schedule.step()
with torch.inference_mode():
    guesses = torch.cat([model(batch).argmax(1) for batch in test_images.split(500)])
print((guesses == test_labels).float().mean().item())
