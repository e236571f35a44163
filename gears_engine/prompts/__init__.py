"""Prompt files, folders and standard input, read into items."""

from gears_engine.prompts.images import ImageRules
from gears_engine.prompts.items import items_from_texts, read_items, read_prompts, unique

__all__ = ["ImageRules", "items_from_texts", "read_items", "read_prompts", "unique"]
