"""gears-bench: the engine measured beside baselines built from diffusers."""
