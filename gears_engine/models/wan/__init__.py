"""Wan2.1 text-to-video: our own forward passes over the weights of diffusers' and transformers' modules."""
