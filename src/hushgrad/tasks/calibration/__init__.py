"""Calibrating a trained model under the budget. `calibrator` is the entry; it calls `scores` or `classes`."""
