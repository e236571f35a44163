"""A user's own method and reward as files, and a way to start afresh as a new process would."""

import sys

from gears_engine.core import plugins

METHOD = """
from lengths import EXTRA


async def few(ctx, drafts: int = 2):
    samples = [await ctx.draft(number) for number in range(drafts + EXTRA)]
    return ctx.best(samples)
"""
REWARD = """
def colours(video, prompt, fps):
    red, green, _ = video.float().mean((0, 1, 2))
    return {"red": red, "green": green}
"""


def save_own_code(folder):
    """Returns the flags that name it."""
    folder.mkdir(exist_ok=True)
    (folder / "method.py").write_text(METHOD)
    (folder / "lengths.py").write_text("EXTRA = 0\n")
    (folder / "reward.py").write_text(REWARD)
    return [f"--method={folder}/method.py:few", f"--reward={folder}/reward.py:colours"]


def forget_code(under):
    """Unload the plug-ins, and the modules and import paths in the folder `under`."""
    plugins._LOADED.clear()
    plugins._RECEIVED.clear()
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(under))]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(str(under)):
            del sys.modules[name]
