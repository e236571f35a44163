"""Launches decodes and rewards between steps, and delivers results when the device is done."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from gears_engine.core.scoring import Answer
from gears_engine.core.types import Frames, Reward
from gears_engine.core.work import Decoded, Evaluation
from gears_engine.models.backbone import Backbone
from gears_engine.runtime.answers import PendingAnswer, launch_reward
from gears_engine.runtime.decoder import Decoder
from gears_engine.runtime.timeline import Timeline
from gears_engine.runtime.worker import resolve
from gears_engine.weights.transfer import download, upload


class _OffloadedReward(Protocol):
    """What a reward has if its `is_offloaded` is true."""

    def on_device(self) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Download:
    """A decode on its way to page-locked memory. It is valid only once its stage has finished."""

    frames: Tensor
    finite: Tensor
    note: str | None
    dtype: torch.dtype
    is_preview: bool
    preview_refusal: str | None

    def read(self) -> Decoded:
        return Decoded(
            self.frames.numpy(),
            fault=self._fault(),
            note=self.note,
            is_preview=self.is_preview,
            preview_refusal=self.preview_refusal,
        )

    def _fault(self) -> str | None:
        latent_is_finite, frames_are_finite = self.finite.tolist()
        if latent_is_finite and frames_are_finite:
            return None
        stage = "decoding" if latent_is_finite else "denoising"
        return f"{stage} in {self.dtype} gave values that are not finite"


class Evaluator:
    """Its methods run on the worker. They settle `future` later, and never wait for the device,
    except once to check the tiny decoder, and before a visit of an offloaded reward.

    No `deliver` may hold a tensor on the device, or `self`. It outlives its job, and would keep a
    video there through the next step, or the weights after the engine has closed.
    """

    def __init__(self, backbone: Backbone, reward: Future[Reward], timeline: Timeline) -> None:
        self._backbone = backbone
        self._loading_reward = reward
        self._timeline = timeline

    @property
    def _reward(self) -> Reward:
        """The executor asks for no score before it has loaded."""
        return self._loading_reward.result()

    def decode(self, decoder: Decoder, state: Tensor, preview: bool, future: Future[Decoded]) -> None:
        def deliver() -> None:
            resolve(future, video.read())

        with self._timeline.stage("decode", then=deliver):
            _, video = self._launch_decode(decoder, state, preview)

    def score(self, frames: Frames, prompt: str, future: Future[Answer]) -> None:
        def deliver() -> None:
            resolve(future, scores.read())

        with self._timeline.stage("score", then=deliver):
            # A copy, because torch cannot read an array that is reversed or read-only.
            device_frames = upload(frames.copy(), torch.uint8, self._backbone.device)
            scores = self._launch_reward(device_frames, prompt)

    def evaluate(
        self,
        decoder: Decoder,
        state: Tensor,
        prompt: str,
        preview: bool,
        future: Future[Evaluation],
    ) -> None:
        """One job, so that no step comes between the two and the frames are freed at its end."""

        def deliver() -> None:
            resolve(future, Evaluation(video.read(), scores.read()))

        with self._timeline.stage("decode"):
            device_frames, video = self._launch_decode(decoder, state, preview)
        with self._timeline.stage("score", then=deliver):
            scores = self._launch_reward(device_frames, prompt)

    def decode_for_later(self, decoder: Decoder, state: Tensor, preview: bool) -> Download:
        """The first half of `evaluate`. The video waits on the host, where there is room for many."""
        with self._timeline.stage("decode"):
            _, video = self._launch_decode(decoder, state, preview)
        return video

    @contextmanager
    def visit_of_the_reward(self) -> Iterator[None]:
        """Keep an offloaded reward on the device. Inside, earlier videos have reached the host."""
        with ExitStack() as visit:
            with self._timeline.stage("score"):
                visit.enter_context(cast(_OffloadedReward, self._reward).on_device())
            # The reward's copy keeps the device busy during this wait.
            self._timeline.retire(leave=1)
            yield

    def score_later(self, video: Download, prompt: str, future: Future[Evaluation]) -> None:
        """The second half of `evaluate`. It belongs inside `visit_of_the_reward`."""

        def deliver() -> None:
            resolve(future, Evaluation(video.read(), scores.read()))

        with self._timeline.stage("score", then=deliver):
            device_frames = upload(video.frames, torch.uint8, self._backbone.device)
            scores = self._launch_reward(device_frames, prompt)

    def _launch_decode(self, decoder: Decoder, state: Tensor, preview: bool) -> tuple[Tensor, Download]:
        """The frames on the device, and their copy for the host."""
        mode_before = decoder.mode
        is_preview = preview and decoder.may_preview(state)
        frames, finite = decoder.decode(state, is_preview)
        note = decoder.fallback_note if decoder.mode > mode_before else None
        video = Download(
            frames=download(frames),
            finite=download(finite),
            note=note,
            dtype=self._backbone.dtype,
            is_preview=is_preview,
            preview_refusal=self._backbone.previews.refusal if preview else None,
        )
        return frames, video

    def _launch_reward(self, device_frames: Tensor, prompt: str) -> PendingAnswer:
        return launch_reward(self._reward, device_frames, prompt, self._backbone.fps)
