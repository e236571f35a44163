"""Scores videos outside a search: files, and the candidates of a finished run."""
