"""The server optimizers, which are TFF's own."""

import tensorflow_federated as tff

from pocketfed.core.settings import ServerSettings

_ADAPTIVE_RATE = 0.01
# The second moment's decay and the degree of adaptivity of Reddi et al., "Adaptive Federated Optimization".
_BETA_2, _EPSILON = 0.99, 1e-3


def server_optimizer(server: ServerSettings) -> tff.learning.optimizers.Optimizer:
    optimizers = tff.learning.optimizers
    if server.optimizer in ("sgd", "momentum"):
        momentum = server.momentum if server.optimizer == "momentum" else None
        return optimizers.build_sgdm(server.learning_rate or 1.0, momentum or None)
    build = optimizers.build_adam if server.optimizer == "adam" else optimizers.build_yogi
    return build(server.learning_rate or _ADAPTIVE_RATE, server.momentum, _BETA_2, _EPSILON)
