"""The device: join a fleet, fetch the plan, train, upload."""
