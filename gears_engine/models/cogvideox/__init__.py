"""CogVideoX-2B: our own forward passes over diffusers' weights."""
