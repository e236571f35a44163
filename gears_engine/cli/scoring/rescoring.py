"""Scores a finished run's candidates again, and writes nothing."""

from collections.abc import Iterable
from pathlib import Path

from gears_engine.cli.scoring.judge import Judge
from gears_engine.cli.scoring.kept_latents import LatentReader
from gears_engine.core.video import read_video
from gears_engine.runs.kept import finished_candidates, intact_file
from gears_engine.runs.latents import read_latent
from gears_engine.runs.layout import Record

FROM_MP4S = (
    "These scores are of the MP4s, whose compression moves scores and can change a winner. "
    "For the frames that the search saw, make the run with --keep-latents."
)


def has_latents(records: Iterable[Record]) -> bool:
    """Whether every item has. Scores of latents and of MP4s must not be mixed."""
    return all(record["latent"] for record in records)


class Rescorer:
    def __init__(self, folder: Path, judge: Judge, latents: LatentReader | None) -> None:
        """Without `latents`, it reads the MP4s."""
        self._folder = folder
        self._judge = judge
        self._latents = latents

    def scores_by_candidate(self, record: Record) -> dict[str, Record | None]:
        """Of each that was kept. A file that is missing or has changed raises `DamagedFileError`."""
        kind = "latent" if self._latents else "video"
        kept = [candidate for candidate in finished_candidates(record) if candidate.get(kind)]
        return {candidate["id"]: self._scores(record, candidate[kind]) for candidate in kept}

    def _scores(self, record: Record, path: str) -> Record | None:
        file = intact_file(self._folder, record, path)
        if self._latents:
            frames = self._latents.frames(read_latent(self._folder, path))
            return self._judge.scores(frames, record["prompt"], self._latents.fps)
        video, fps = read_video(file)
        return self._judge.scores(video, record["prompt"], fps)
