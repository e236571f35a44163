"""When a search with a time limit must stop."""

import asyncio
from collections.abc import Awaitable, Callable


class TimeLimit:
    def __init__(self, seconds: float | None, began: Callable[[], Awaitable[object]] | None) -> None:
        """The clock starts once `began` returns, so that waiting behind other searches costs nothing."""
        self._seconds = seconds or 0
        self._began = began
        self._has_video = asyncio.Event()

    def note_video(self) -> None:
        self._has_video.set()

    async def reached(self) -> None:
        """Return when the time is up, but not before there is a video to return."""
        if self._began:
            await self._began()
        await asyncio.sleep(self._seconds)
        await self._has_video.wait()
