"""transformers in float32: what it does with each row, and how much its own rounding moves that."""
