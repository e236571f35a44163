"""Exports a run's candidates as preference pairs: a chosen and a rejected video for the same item."""
