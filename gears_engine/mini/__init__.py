"""`mini`: a small trained model in Wan's architecture that draws moving shapes, with its reward and diagnoser."""

from pathlib import Path

from gears_engine.mini.diagnoser import MiniDiagnoser
from gears_engine.mini.ideal_fit import held_out
from gears_engine.mini.reward import MiniReward
from gears_engine.mini.vocabulary import PROMPTS

WEIGHTS = Path(__file__).parent / "weights"

__all__ = ["PROMPTS", "WEIGHTS", "MiniDiagnoser", "MiniReward", "held_out"]
