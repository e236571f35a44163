"""A search method of your own: draft a few videos, then keep re-noising the best one.

Run this file to try it on `mini`, or name the method in a command:

    gears generate "a red circle moving right" --model mini --out run \
        --method examples/own_method.py:climb --set rounds=4
"""

from gears_engine import Engine
from gears_engine.search import Context, Sample


async def climb(ctx: Context, drafts: int = 3, rounds: int = 3, level: float = 0.7) -> Sample:
    """The keyword parameters are its settings. `--set` changes them, and the run records them."""
    best = ctx.best(await ctx.gather(ctx.draft(number) for number in range(drafts)))
    for round_number in range(1, rounds + 1):
        # A latent's name decides its noise, so each attempt needs a name of its own.
        noisy = ctx.renoise(best.latent, level, name=f"climb{round_number}")
        clean = await ctx.rollout(noisy)
        attempt = await ctx.score(clean, parent=best, round=round_number)
        best = ctx.best([best, attempt])
    return best


if __name__ == "__main__":
    with Engine.from_pretrained("mini", steps=10, method=f"{__file__}:climb", set={"rounds": 2}) as engine:
        result = engine.generate("a red circle moving right")
    for candidate in result.candidates:
        print(f"{candidate.id:8} total {candidate.scores.total:.3f}")
    print(f"{result.winner} won, after {result.nfe} passes")
