"""Brokers: a ready Mosquitto set-up for real fleets, and an embedded one for this machine."""
