"""One device's round in PyTorch, which runs the frozen backbone for every batch. run.py starts it.

The photos are already decoded and normalised, and nothing is sent anywhere.
"""

import json
import sys
import time

import numpy as np
import timm
import torch

name, file, epochs, batch_size = sys.argv[1:]
torch.set_num_threads(1)
backbone, data = timm.create_model(name, pretrained=True).eval(), np.load(file)
mean, deviation = (np.float32(backbone.pretrained_cfg[key]) for key in ("mean", "std"))
x = torch.tensor((data["x"] / np.float32(255) - mean) / deviation).permute(0, 3, 1, 2)
y = torch.tensor(data["y"]).long()
head = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(data["features"].shape[1], 10))
optimizer = torch.optim.SGD(head.parameters(), 0.001)


@torch.no_grad()
def features(photos: torch.Tensor) -> torch.Tensor:
    pooled = backbone.forward_features(photos).mean((2, 3))
    return torch.nn.functional.layer_norm(pooled, pooled.shape[1:], eps=1e-3)


def round_seconds(layout: torch.memory_format) -> float:
    backbone.to(memory_format=layout)
    start = time.process_time()
    for _ in range(int(epochs)):
        for rows in torch.randperm(len(x)).split(int(batch_size)):
            optimizer.zero_grad()
            logits = head(features(x[rows].contiguous(memory_format=layout)))
            torch.nn.functional.cross_entropy(logits, y[rows]).backward()
            optimizer.step()
    return time.process_time() - start


difference = float(np.abs(features(x[:20]).numpy() - data["features"][:20]).max())
fastest = min(round_seconds(layout) for layout in (torch.contiguous_format, *[torch.channels_last] * 2))
print(json.dumps({"round": fastest, "difference": difference}))
