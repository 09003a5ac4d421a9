"""The demo's experiment, and its plan as exported."""
