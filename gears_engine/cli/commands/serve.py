"""Serve searches over HTTP, behind the /v1/videos API, with a page to try them on."""

import argparse
import importlib.util
import re
from pathlib import Path

from gears_engine.cli import options
from gears_engine.cli.shell import say
from gears_engine.core.errors import InputError
from gears_engine.server.limits import MEGABYTE, Limits

_LIBRARIES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run folder, which keeps the jobs")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs GEARS_API_KEY (127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free (8000)")
    parser.add_argument(
        "--expire-after", metavar="TIME", help="delete a job this long after its end, such as 30m, 12h or 7d (never)"
    )

    usual = Limits()
    group = parser.add_argument_group("limits")

    def add_limit(flag: str, default: float, summary: str, kind: type = float) -> None:
        group.add_argument(flag, type=kind, default=default, metavar="N", help=f"{summary} ({default:g})")

    add_limit("--max-queue", usual.queue, "jobs that have not ended", kind=int)
    add_limit("--max-nfe", usual.nfe, "passes per job, at the server's size", kind=int)
    add_limit("--max-video-growth", usual.video_growth, "a video's pixels, as a multiple of the server's own size")
    add_limit("--max-upload-mb", usual.upload_bytes / MEGABYTE, "megabytes in a request")
    add_limit("--max-image-megapixels", usual.image_pixels / 1e6, "of an uploaded image")
    options.add_settings(parser)
    options.add_engine(parser)


def run(arguments: argparse.Namespace) -> None:
    from gears_engine.cli.opening import open_engine
    from gears_engine.cli.request import identity_from, with_the_folders_defaults
    from gears_engine.models.catalog import describe
    from gears_engine.runs.folder import RunFolder
    from gears_engine.runs.manifest import find_manifest
    from gears_engine.server.address import bound_socket, key_from_environment

    _require_libraries()
    limits = _limits_from(arguments)
    expire_after = _seconds(arguments.expire_after)
    key = key_from_environment()
    with bound_socket(arguments.host, arguments.port, has_key=key is not None) as bound:
        arguments = with_the_folders_defaults(arguments, find_manifest(arguments.out))
        spec = describe(arguments.model)
        settings = options.settings_for(spec, arguments)
        engine_options = options.engine_from(arguments)
        identity = identity_from(arguments, spec, settings, has_images=spec.takes_image != "never")

        with RunFolder(arguments.out, identity) as folder:
            say(f"Loading {arguments.model}")
            # Jobs are planned by the device's pace, and a remembered one may be from a moment when it was busy.
            with open_engine(engine_options, hurried=False) as engine:
                from gears_engine.server.service import serving

                folder.require_admission(engine.environment)
                with serving(engine, folder, bound, key=key, limits=limits, expire_after=expire_after) as service:
                    unfinished = len(service.jobs.table.searches())
                    if unfinished:
                        say(f"Going on with the jobs that had not ended: {unfinished}")
                    say(f"Serving {spec.name} at {service.url}")
                    service.supervisor.work()


def _require_libraries() -> None:
    missing = [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(f'the server needs {", ".join(missing)}: pip install ".[serve]" in a clone')


def _limits_from(arguments: argparse.Namespace) -> Limits:
    for name in ("max_queue", "max_nfe", "max_video_growth", "max_upload_mb", "max_image_megapixels"):
        value = getattr(arguments, name)
        if not 0 < value < float("inf"):
            raise InputError(f"--{name.replace('_', '-')} must be a number above 0, not {value}")
    return Limits(
        queue=arguments.max_queue,
        nfe=arguments.max_nfe,
        video_growth=arguments.max_video_growth,
        upload_bytes=int(arguments.max_upload_mb * MEGABYTE),
        image_pixels=int(arguments.max_image_megapixels * 1e6),
    )


def _seconds(duration: str | None) -> float | None:
    """The unit is needed, since taking days for seconds would delete every video."""
    if duration is None:
        return None
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", duration.strip().lower())
    if not match or not float(match[1]):
        raise InputError(
            f"--expire-after must be a time above 0 with its unit, such as 30m, 12h or 7d, not {duration!r}"
        )
    return float(match[1]) * _SECONDS_IN[match[2]]
