"""Frames to and from video files, and to JPEG. All of it blocks: keep it off the event loop and the GPU thread."""

from __future__ import annotations

import importlib
import io
import threading
from fractions import Fraction
from pathlib import Path
from typing import cast

import numpy as np

from gears_engine.core.errors import InputError
from gears_engine.core.types import Frames

_BT709 = 1  # H.273's code for the matrix, the primaries and the transfer curve alike.
ENCODER_THREADS = 4
_X264_THREADS = f"threads={ENCODER_THREADS}"
_X264_THREADS_FOR_LARGE_FRAMES = "threads=16:lookahead-threads=8"
"""Looking ahead gets more threads too, since that covers most of a short clip and the encoding waits for it."""
_LARGE_FRAME_PIXELS = 640 * 360
_X264 = {"profile": "high", "preset": "fast", "crf": "16"}
_VP9 = {"crf": "18", "b": "0", "cpu-used": "4"}
_CONTAINERS = {"mp4": "mp4", "m4v": "mp4", "mov": "mov", "mkv": "matroska", "webm": "webm"}
"""FFmpeg's names, by the suffix of a file."""
FORMATS = (*_CONTAINERS, "gif")


def load_encoder_in_background() -> None:
    """So that the first video does not wait for FFmpeg's libraries."""
    threading.Thread(target=importlib.import_module, args=("av",), name="gears-import", daemon=True).start()


def write_mp4(frames: Frames, path: Path, fps: float) -> None:
    """Write H.264 that browsers play with the right colours. The same frames give the same bytes."""
    Path(path).write_bytes(encode_video(frames, fps, "mp4"))


def encode_video(frames: Frames, fps: float, format: str) -> bytes:
    """The contents of a file in one of `FORMATS`. WebM holds VP9, and the other containers hold H.264."""
    if not isinstance(format, str) or format not in FORMATS:
        raise InputError(f"a video can be saved as {', '.join(FORMATS)}, not as {format!r}")
    _check_pixels(frames, axes=("frames", "height", "width"))
    if not 0.01 <= fps <= 1000:
        raise InputError(f"fps must be between 0.01 and 1000, not {fps}")
    if format == "gif":
        return _encode_gif(frames, fps)
    return _encode_with_ffmpeg(frames, fps, _CONTAINERS[format])


def _encode_with_ffmpeg(frames: Frames, fps: float, container_name: str) -> bytes:
    import av
    from av.video.reformatter import ColorRange

    count, height, width, _ = frames.shape
    if height % 2 or width % 2:
        raise InputError(f"a video file needs an even width and height, not {width}x{height}")
    encoder = "libvpx-vp9" if container_name == "webm" else "libx264"

    # Muxing in memory keeps FFmpeg from reading a path as a URL. Its faststart pass needs a named file,
    # so room for an MP4's index is reserved at the front instead; a frame takes under 48 bytes of it.
    index_room = {"moov_size": str(2048 + 48 * count)} if container_name in ("mp4", "mov") else {}
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container_name, container_options=index_room) as container:
        rate = Fraction(fps).limit_denominator(1001)
        options = _x264_options(width * height) if encoder == "libx264" else dict(_VP9)
        stream = cast("av.VideoStream", container.add_stream(encoder, rate=rate, options=options))
        codec = stream.codec_context
        codec.width = width
        codec.height = height
        codec.pix_fmt = "yuv420p"
        codec.colorspace = _BT709
        codec.color_primaries = _BT709
        codec.color_trc = _BT709
        codec.color_range = ColorRange.MPEG
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range=ColorRange.MPEG)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def _x264_options(frame_pixels: int) -> dict[str, str]:
    """The bytes depend on the thread count and on some SIMD paths, so neither is left to the machine."""
    threads = _X264_THREADS_FOR_LARGE_FRAMES if frame_pixels >= _LARGE_FRAME_PIXELS else _X264_THREADS
    return {**_X264, "x264-params": f"{threads}:sliced-threads=0:cpu-independent=1"}


def _encode_gif(frames: Frames, fps: float) -> bytes:
    from PIL import Image

    # A GIF counts in hundredths of a second. Rounding each frame's start, and not its length, keeps the speed right.
    starts_in_ms = 10 * np.round(np.arange(len(frames) + 1) * 100 / fps).astype(int)
    durations = np.diff(starts_in_ms).tolist()
    images = [Image.fromarray(pixels) for pixels in frames]
    buffer = io.BytesIO()
    images[0].save(buffer, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0)
    return buffer.getvalue()


def read_video(path: Path | str) -> tuple[Frames, float]:
    """Return the frames and the frame rate of a video file."""
    import av

    try:
        # FFmpeg gets no name to interpret, and no protocol by which a playlist could open other files or URLs.
        contents = io.BytesIO(Path(path).read_bytes())
        with av.open(contents, "r", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
            rate = stream.average_rate or stream.guessed_rate
            if not frames or not rate:
                raise ValueError("it has no frames or no frame rate")
            return np.stack(frames).astype(np.uint8, copy=False), float(rate)
    except (OSError, ValueError, av.FFmpegError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the video {path}: {cause}") from error


def keyframes(frames: Frames, count: int = 4) -> Frames:
    """Copy `count` evenly spaced frames, from the first to the last. A shorter video repeats some."""
    if count < 1 or not len(frames):
        raise InputError(f"cannot take {count} keyframes from {len(frames)} frames")
    last_index = len(frames) - 1
    gaps = max(count - 1, 1)
    return frames[np.arange(count) * last_index // gaps]


def to_jpeg(frame: Frames) -> bytes:
    """Encode one [height, width, 3] frame."""
    from PIL import Image

    _check_pixels(frame, axes=("height", "width"))
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def _check_pixels(pixels: Frames, axes: tuple[str, ...]) -> None:
    """`axes` names the axes that must come before the three colours."""
    ends_in_colours = pixels.shape[len(axes) :] == (3,)
    if pixels.dtype != np.uint8 or not ends_in_colours or not pixels.size:
        wanted = f"[{', '.join(axes)}, 3]"
        raise InputError(f"expected uint8 RGB as {wanted}, not {pixels.dtype} {list(pixels.shape)}")
