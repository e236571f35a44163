"""A `Diagnoser` that repairs `mini`'s prompts by rule, where a real search asks an MLLM."""

import torch

from gears_engine.mini.measures import Measures
from gears_engine.mini.vocabulary import named
from gears_engine.types import Case, Diagnoser, Diagnosis


class MiniDiagnoser(Diagnoser):
    """Adds the words for what the candidate lacks, but never overrules what its prompt already asks for."""

    async def diagnose(self, case: Case) -> Diagnosis:
        speed = float(Measures(torch.tensor(case.keyframes)).speed())
        # A few keyframes show the distance covered but not the shaking. That shows as an MQ too low for the speed.
        faults = {
            ("speed", "fast"): case.focus == "mq" and speed < 0.8,
            ("steadiness", "smoothly"): case.scores.mq**2 < (0.85 if case.focus == "mq" else 0.5) * speed,
            ("sharpness", "sharp"): case.focus == "vq" or case.scores.vq < 0.4,
        }
        asked = named(case.prompt)
        words = [word for (attribute, word), found in faults.items() if found and attribute not in asked]
        return Diagnosis(", ".join([case.prompt.rstrip(". "), *words]) if words else case.prompt)
