"""Measuring a model on held-out data: exactly, for internal use, or with noise, for publication and validation."""
