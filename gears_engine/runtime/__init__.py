"""Runs the work that searches ask for, on one device."""
