"""Backbones and the reward model."""
