"""The `scatter` model: fixed wavelet features, whitened under the budget, and a linear classifier on them."""
