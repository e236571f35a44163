"""Makes a small set of preference pairs with `mini`, and opens it. It needs pandas.

It writes the folders `preference-run` and `preference-pairs` into the current one.
"""

import subprocess
import sys
from pathlib import Path

import pandas

PROMPTS = Path(__file__).with_name("prompts.txt")
RUN = "preference-run"
PAIRS = Path("preference-pairs")


def gears(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "gears_engine", *map(str, arguments)], check=True)


search = ["--model=mini", "--steps=10", "--method=best-of-n", "--population=3"]
gears("generate", "--prompts", PROMPTS, *search, "--keep-candidates", "--keep-latents", "--out", RUN)
if not PAIRS.exists():
    gears("export-pairs", RUN, PAIRS, "--min-margin=0.01")

pairs = pandas.read_json(PAIRS / "metadata.jsonl", lines=True, dtype=False)
print(pairs[["prompt", "chosen_file_name", "rejected_file_name", "margin"]].to_string())
