"""Time pfl with PyTorch. As one of several processes, it is told so through pfl's own variables."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops import pytorch_ops
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import nn
from torch.nn import functional
from work import MODELS, PADDING, Case, Stopwatch, times_evaluation

EVALUATION_BATCH = {"2nn": 1000, "cnn": 50, "char-lstm": 100}


def parameter(values: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(values.copy()))


class Network(nn.Module):
    """One of the paper's models, from Keras's weights."""

    def __init__(self, model: str, weights: list[np.ndarray]) -> None:
        super().__init__()
        self.ignored = PADDING if model == "char-lstm" else -1
        self.convolutions, self.embedding, self.lstm = nn.ParameterList(), None, None
        if model == "cnn":
            for kernel, bias in weights[0:2], weights[2:4]:
                filters = torch.from_numpy(kernel).permute(3, 2, 0, 1)
                self.convolutions.append(nn.Parameter(filters.clone(memory_format=torch.channels_last)))
                self.convolutions.append(parameter(bias))
            weights = weights[4:]
        if model == "char-lstm":
            self.embedding, self.lstm = parameter(weights[0]), nn.LSTM(8, 256, num_layers=2)
            for layer in range(2):
                kernel, recurrent, bias = weights[1 + 3 * layer : 4 + 3 * layer]
                for name, values in ("weight_ih", kernel.T), ("weight_hh", recurrent.T), ("bias_ih", bias):
                    getattr(self.lstm, f"{name}_l{layer}").data.copy_(torch.from_numpy(values))
                getattr(self.lstm, f"bias_hh_l{layer}").requires_grad_(False).zero_()  # Keras has one bias.
            weights = weights[7:]
        self.dense = nn.ParameterList(parameter(values.T) for values in weights)
        # Indexing a ParameterList costs more than a small layer does.
        self.layers = list(zip(list(self.dense)[::2], list(self.dense)[1::2], strict=True))
        self.filters = list(zip(list(self.convolutions)[::2], list(self.convolutions)[1::2], strict=True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.lstm is not None:
            x = self.lstm(functional.embedding(x.T, self.embedding))[0].flatten(0, 1)
        if self.filters:
            x = x.permute(0, 3, 1, 2)
            for kernel, bias in self.filters:
                x = functional.max_pool2d(functional.conv2d(x, kernel, bias, padding=2), 2).relu()
            x = x.permute(0, 2, 3, 1)
        x = x.flatten(1)
        for kernel, bias in self.layers[:-1]:
            x = functional.linear(x, kernel, bias).relu()
        return functional.linear(x, *self.layers[-1])

    def loss(self, x: torch.Tensor, y: torch.Tensor, reduction: str = "mean") -> torch.Tensor:
        return functional.cross_entropy(
            self(x), y.t().flatten(), ignore_index=self.ignored, reduction=reduction
        )

    @torch.no_grad()
    def metrics(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, Weighted]:
        return {"loss": Weighted(self.loss(x, y, "sum").item(), int((y != self.ignored).sum()))}


class Timing(TrainingProcessCallback):
    def __init__(self) -> None:
        self.stopwatch, self.rounds_done = Stopwatch(), 0

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.stopwatch.round_done()
        self.rounds_done += 1
        return False, Metrics()


class Training(FederatedAveraging):
    """pfl would also score every client twice in its first round, which the others are not asked to do."""

    def get_next_central_contexts(self, model, iteration, *parameters):
        return super().get_next_central_contexts(model, iteration + 1, *parameters)


def dataset(pair: tuple[np.ndarray, np.ndarray]) -> Dataset:
    return Dataset((torch.from_numpy(pair[0]), torch.from_numpy(pair[1]).long()))


def measure(case: Case, record: Path) -> None:
    rounds = [list(map(dataset, case.shuffled(index))) for index in range(len(case.orders))]
    network, timing = Network(case.model, case.weights), Timing()
    model = PyTorchModel(
        network,
        local_optimizer_create=lambda parameters, lr: torch.optim.SGD(parameters, lr, fused=True),
        central_optimizer=torch.optim.SGD(network.parameters(), 1.0),
    )
    sizes = {client: len(y) for client, (_, y) in enumerate(case.clients)}
    clients = FederatedDataset(
        lambda client: rounds[timing.rounds_done][client],
        get_user_sampler("minimize_reuse", list(sizes)),
        # With these, pfl balances the load between its processes.
        user_id_to_weight=sizes if len(set(sizes.values())) > 2 else None,
    )
    Training().run(
        NNAlgorithmParams(len(rounds) + 1, len(rounds) + 2, train_cohort_size=len(sizes), val_cohort_size=0),
        SimulatedBackend(clients, clients, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=MODELS[case.model], local_batch_size=case.batch_size
        ),
        callbacks=[timing],
        send_metrics_to_platform=False,
    )
    share, in_batches = (
        dataset(case.test).get_worker_partition(),
        NNEvalHyperParams(EVALUATION_BATCH[case.model]),
    )

    def evaluate() -> float:
        ((_, loss),) = model.evaluate(share, eval_params=in_batches)
        (totals,) = pytorch_ops.distributed.all_reduce([torch.tensor([loss.weighted_value, loss.weight])])
        return float(totals[0] / totals[1])

    is_first = pytorch_ops.distributed.global_rank == 0
    timing.stopwatch.finish(
        evaluate, record if is_first else None, times_evaluation=times_evaluation(case.name)
    )


if __name__ == "__main__":
    folder, label = Path(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    torch.set_flush_denormal(True)
    np.random.seed(0)
    for name in sys.argv[3:]:
        measure(Case.read(folder, name), folder / f"{name}.{label}.json")
