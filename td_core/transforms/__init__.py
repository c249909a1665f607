"""From data in its own units, with gaps, to the channels that an encoder reads."""
