"""Run folders and the models that devices keep."""
