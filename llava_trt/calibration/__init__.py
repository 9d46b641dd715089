"""Quantising with the error in view: `build --calibrate` and `--max-kl`."""
