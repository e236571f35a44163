"""Diagnosers: an MLLM looks at a weak candidate's keyframes and rewrites its prompt."""

from gears_engine.diagnosis.chat import ChatDiagnoser
from gears_engine.diagnosis.local import LocalDiagnoser, choose_model

__all__ = ["ChatDiagnoser", "LocalDiagnoser", "choose_model"]
