"""Reads LoRA files as start-up does."""

from gears_engine.startup.needs import check_own_files


def read_loras(spec, entries):
    return check_own_files(spec, spec.defaults, loras=entries).loras
