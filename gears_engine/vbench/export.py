"""Copies a run's videos into the flat folder of `<prompt>-<i>.mp4` that VBench's evaluator reads."""

import filecmp
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gears_engine.errors import InputError
from gears_engine.run_folder import read_manifest, read_results

_MAX_NAME_BYTES = 255


@dataclass
class Export:
    videos: int = 0
    problems: list[str] = field(default_factory=list)
    """Why the evaluator would score something other than the whole run."""
    warnings: list[str] = field(default_factory=list)


def export(run: Path, destination: Path, per_prompt: int = 5, expected: Iterable[str] = ()) -> Export:
    """Copy what can be copied, and never overwrite. A prompt in `expected` is missed even if the run has none of it."""
    if per_prompt < 1:
        raise InputError(f"videos per prompt must be at least 1, not {per_prompt}")
    numbered: dict[str, dict[int, Path]] = {prompt: {} for prompt in expected}
    numbered |= _numbered(run, per_prompt)
    try:
        destination.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {destination}: {error.strerror}") from error

    outcome, names = Export(), set()
    spellings: dict[str, str] = {}
    for prompt, videos in numbered.items():
        if (other := spellings.setdefault(prompt.casefold(), prompt)) != prompt:
            outcome.warnings.append(f"{other!r} and {prompt!r} differ only in case, so they clash on some disks")
        faults = []
        if missing := [str(i) for i in range(per_prompt) if i not in videos]:
            faults.append(f"the run has no video {', '.join(missing)} of 0 to {per_prompt - 1}")
        for i, video in videos.items():
            names.add(name := f"{prompt}-{i}.mp4")
            if fault := _unnameable(name) or _copy(video, destination / name):
                faults.append(fault)
            else:
                outcome.videos += 1
        outcome.problems += [f"{prompt[:80]!r}: {fault}" for fault in dict.fromkeys(faults)]
    # The evaluator takes the extension of all videos from the folder's first entry, and would score another run's.
    for stray in sorted({entry.name for entry in destination.iterdir()} - names):
        outcome.problems.append(f"{stray!r} is in {destination} but not of this run; move it away")
    return outcome


def _numbered(run: Path, per_prompt: int) -> dict[str, dict[int, Path]]:
    """Each original prompt's videos, numbered in the order of their seeds."""
    read_manifest(run)
    found: dict[str, set[tuple[int, Path]]] = {}
    for record in read_results(run):
        found.setdefault(record["prompt"], set()).add((record["seed"], run / record["video"]))
    if not found:
        raise InputError(f"{run} has no finished videos")
    shared = sorted({seed for videos in found.values() for seed, _ in videos})
    numbered = {}
    for prompt, videos in found.items():
        # Where all prompts use the same seeds, a missing one leaves a gap, so finishing the run renames nothing.
        matched = len(shared) <= per_prompt and len(dict(videos)) == len(videos)
        numbered[prompt] = {
            shared.index(seed) if matched else i: path for i, (seed, path) in enumerate(sorted(videos)) if path.exists()
        }
    return numbered


def _unnameable(name: str) -> str | None:
    if Path(name).name != name or "\0" in name:
        return "a file name cannot hold a slash or a NUL"
    if (size := len(name.encode())) > _MAX_NAME_BYTES:
        return f"its file name would have {size} bytes, and the limit is {_MAX_NAME_BYTES}"
    return None


def _copy(video: Path, target: Path) -> str | None:
    """Why `target` is not a copy of `video` afterwards, if it is not."""
    try:
        with video.open("rb") as source, target.open("xb") as copy:
            try:
                shutil.copyfileobj(source, copy)
                copy.flush()
            except BaseException:
                target.unlink()
                raise
    except FileExistsError:
        if not (target.is_file() and filecmp.cmp(video, target, shallow=False)):
            return f"{target.name[-80:]!r} exists with other contents, and was left as it is"
    except OSError as error:
        return f"cannot copy {video.name}: {error.strerror}"
    return None
