"""The public datasets of the FedAvg paper."""
