"""The thin layer that connects protocol state machines to an MQTT broker."""
