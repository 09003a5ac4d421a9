"""What a model is fed: the schema that a plan fixes, and the readers that simulator and device share."""
