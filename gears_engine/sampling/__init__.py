"""Noise levels, solver coefficients and the growth of a small latent."""
