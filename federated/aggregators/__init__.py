"""The ways to combine a cohort's updates."""
