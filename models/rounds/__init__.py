"""The rules of a round, shared by the simulator and the coordinator."""
