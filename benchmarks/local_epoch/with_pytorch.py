"""The same models in eager PyTorch, from the same weights, with images channels-last as oneDNN prefers."""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch
from timing import LEARNING_RATE, serve
from torch import nn


class Rows(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


class Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(258, 8)
        self.lstm = nn.LSTM(8, 256, num_layers=2, batch_first=True)
        self.logits = nn.Linear(256, 258)
        for layer in range(2):  # Keras's cell has one bias, not two.
            getattr(self.lstm, f"bias_hh_l{layer}").requires_grad_(False).zero_()

    def forward(self, x):
        return self.logits(self.lstm(self.embedding(x))[0])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))
        self.joining, self.first_norm = nn.Linear(128, 128), nn.LayerNorm(128, 1e-3)
        self.mixing = nn.Sequential(nn.Linear(128, 256), nn.ReLU(True), nn.Linear(256, 128))
        self.second_norm = nn.LayerNorm(128, 1e-3)

    def forward(self, x):
        heads = [project(x).unflatten(2, (4, 32)).transpose(1, 2) for project in self.projections]
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = self.first_norm(x + self.joining(attended.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.mixing(x))


def same(layer, extra):
    """TensorFlow's SAME padding puts an odd pixel at the end."""
    return nn.Sequential(nn.ZeroPad2d((0, extra, 0, extra)), layer)


def normalised(convolution, channels):
    return nn.Sequential(convolution, nn.BatchNorm2d(channels, eps=1e-3, momentum=0.01))


class Residual(nn.Module):
    def __init__(self, inputs, filters):
        super().__init__()
        shrinks = inputs != filters
        first = same(nn.Conv2d(inputs, filters, 3, 2), 1) if shrinks else nn.Conv2d(inputs, filters, 3, 1, 1)
        self.first = nn.Sequential(normalised(first, filters), nn.ReLU(True))
        self.second = normalised(nn.Conv2d(filters, filters, 3, 1, 1), filters)
        self.shortcut = nn.Conv2d(inputs, filters, 1, 2) if shrinks else nn.Identity()

    def forward(self, x):
        return torch.relu(self.shortcut(x) + self.second(self.first(x)))


def dense(*sizes):
    layers = [each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), nn.ReLU(True))]
    return [Rows(), *layers[:-1]]


def pooled(inputs, filters, size):
    return [nn.Conv2d(inputs, filters, 5, padding=2), nn.ReLU(True), nn.MaxPool2d(size, 2, ceil_mode=True)]


MODELS = {
    "2nn": lambda: nn.Sequential(*dense(784, 200, 200, 10)),
    "cnn": lambda: nn.Sequential(*pooled(1, 32, 2), *pooled(32, 64, 2), *dense(3136, 512, 10)),
    "cifar-cnn": lambda: nn.Sequential(*pooled(3, 64, 3), *pooled(64, 64, 3), *dense(2304, 384, 192, 10)),
    "char-lstm": Characters,
    "transformer": lambda: nn.Sequential(nn.Embedding(258, 128), Block(), Block(), nn.Linear(128, 258)),
    "resnet-8": lambda: nn.Sequential(
        normalised(nn.Conv2d(3, 16, 3, padding=1), 16),
        nn.ReLU(True),
        *(Residual(16, 16), Residual(16, 32), Residual(32, 64)),
        nn.AdaptiveAvgPool2d(1),
        *dense(64, 10),
    ),
}

torch.set_num_threads(1)
folder, batch, name = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
model = MODELS[name]().to(memory_format=torch.channels_last)
parameters = [each for each in model.parameters() if each.requires_grad]
tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
with torch.no_grad():
    for parameter, array in zip(parameters, np.load(folder / "trainable.npz").values(), strict=True):
        if array.ndim == 4:
            array = array.transpose(3, 2, 0, 1)
        elif not any(parameter is table for table in tables):
            array = array.reshape(parameter.shape[::-1]).T
        parameter.copy_(torch.from_numpy(array))
initial = {key: tensor.clone() for key, tensor in model.state_dict().items()}
optimizer = torch.optim.SGD(parameters, LEARNING_RATE)
data = {key: torch.from_numpy(array) for key, array in np.load(folder / "data.npz").items()}
labels = data["y"].long()


def epoch():
    model.load_state_dict(initial)
    losses = []
    for rows in data["order"].reshape(-1, batch):
        x = data["x"][rows]
        logits = model(x.permute(0, 3, 1, 2) if x.ndim == 4 else x)
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), labels[rows].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    for tensor in model.state_dict().values():
        tensor.numpy().copy(order="K")
    return float(np.mean(losses))


serve(epoch)
