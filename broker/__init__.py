"""Everything on the wire and behind it."""
