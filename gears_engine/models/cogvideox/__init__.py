"""CogVideoX-2B: our own transformer forward over diffusers' weights, and its VAE as it is."""
