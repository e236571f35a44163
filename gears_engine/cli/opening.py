"""Opens the engine for a command, with as little waiting before the first draft as can be."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gears_engine.cli import process
from gears_engine.core.pictures import Picture
from gears_engine.core.stages import stage
from gears_engine.host.early_context import create_context_in_background

if TYPE_CHECKING:
    from gears_engine.engine import Engine


def open_engine(options: dict[str, Any], first_image: Picture | None = None) -> Engine:
    """Takes the keywords of `Engine.from_pretrained`, and warms up for an item with `first_image`.

    The reward and a local MLLM may still be loading when it returns: see `Engine.ready`.
    """
    create_context_in_background(options["device"])
    process.switch_threads_often()
    with process.without_full_collections():
        with stage("importing the engine"):
            from gears_engine.engine import Engine
            from gears_engine.startup.choices import checked_choices
            from gears_engine.startup.session import open_session
        process.set_aside_live_objects(collect_first=False)

        session = open_session(checked_choices(**options), first_image=first_image, hurried=True)
        engine = Engine(session)
        with stage("collecting garbage"):
            process.set_aside_live_objects(collect_first=True)
    return engine
