"""What one request, and all of them together, may ask of the server."""

from dataclasses import dataclass

MEGABYTE = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Limits:
    upload_bytes: int = 32 * MEGABYTE
    """Of a request's whole body."""
    upload_seconds: float = 120
    uploads_at_once: int = 8
    """All bodies that are being read or checked may together be this many times `upload_bytes`."""
    image_pixels: int = 52_000_000
    """A phone's largest usual photos have about 50 million."""
    queue: int = 256
    """Jobs that have been accepted and have not ended."""
    nfe: int = 4000
    """A pass on a larger video than the server's own counts for as much more as it takes."""
    video_growth: float = 8
    """A video's pixels over all its frames, as a multiple of those of the server's own size."""
    held_video_bytes: int = 4000 * MEGABYTE
    """Of the decoded videos that one search keeps in memory."""
