"""The federated process as TFF computations, the simulator and plan export."""
