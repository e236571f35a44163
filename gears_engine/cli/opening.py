"""Opens the engine for a command, with as little waiting before the first draft as can be."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gears_engine.cli import process, quick_imports
from gears_engine.core.pictures import Picture
from gears_engine.core.stages import stage
from gears_engine.host import collector
from gears_engine.host.early_context import create_context_in_background
from gears_engine.rewards import needs_no_optional_library

if TYPE_CHECKING:
    from gears_engine.engine import Engine


def open_engine(options: dict[str, Any], first_image: Picture | None = None, *, hurried: bool = True) -> Engine:
    """Takes the keywords of `Engine.from_pretrained`, and warms up for an item with `first_image`.

    If `hurried`, a local MLLM and the reward may still be loading when it returns: see `Engine.ready`.
    """
    may_use_a_gpu = create_context_in_background(options["device"]) is not None
    process.switch_threads_often()
    quick_imports.cache_package_scan()
    if needs_no_optional_library(options["reward"]):
        quick_imports.hide_optional_libraries()
    with collector.freezing_imports(process.is_owned()):
        with stage("importing the engine"), collector.importing():
            if may_use_a_gpu:
                quick_imports.hash_triton_in_background()
            from gears_engine.engine import Engine
            from gears_engine.startup.choices import checked_choices
            from gears_engine.startup.session import open_session

        choices = checked_choices(**options)
        return Engine(open_session(choices, first_image=first_image, hurried=hurried))
