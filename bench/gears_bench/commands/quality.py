"""Score against NFE for each method, over the same prompts and seeds; or VBench's scores from its result files."""

import argparse
from pathlib import Path
from typing import Any

from gears_bench import output, trials
from gears_engine.cli import options
from gears_engine.cli.shell import say
from gears_engine.errors import InputError
from gears_engine.models.catalog import describe
from gears_engine.settings import TURBO, at_speed

ROWS: dict[str, dict[str, Any]] = {
    "one sample": {"method": "base"},
    **{f"best-of-{n}": {"method": "best-of-n", "population": n} for n in (2, 4, 7, 10)},
    "GEARS": {"method": "gears"},
    "GEARS, 3 drafts": {"method": "gears", "population": 3, "keep": 2},
    "GEARS, 9 drafts": {"method": "gears", "population": 9},
    "GEARS, no diagnosis": {"method": "gears", "diagnosis": False},
    **{f"GEARS, {name}": {"method": "gears", "edit_sampler": name} for name in ("ma-sde", "ma-sde-integrated", "sde")},
    "GEARS, paper's loop": {"method": "gears", "loop": "paper"},
    **{
        f"{title}, budget {budget}": {"method": method, "budget": budget}
        for method, title in (("dlbs", "DLBS"), ("evosearch", "EvoSearch"), ("imagery", "ImagerySearch"))
        for budget in (400, 700, 1000)
    },
}
TURBO_ROWS: dict[str, dict[str, Any]] = {
    "exact": {},
    "one sample": {"method": "base"},
    "exact, 17 steps": {"steps": 17},
    "exact, 2 drafts": {"population": 2, "keep": 2},
    **{f"skip {count} steps": {"skip_steps": count} for count in (2, 4)},
    "reuse guidance": {"reuse_guidance": TURBO["reuse_guidance"]},
    "turbo": {"speed": "turbo"},
    "turbo, skip 2 steps": {"speed": "turbo", "skip_steps": 2},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser)
    parser.add_argument(
        "--row",
        nargs="+",
        action="append",
        metavar=("NAME", "SETTING=VALUE"),
        help="a row to run instead of the default ones; may be repeated",
    )
    parser.add_argument("--turbo", action="store_true", help="compare turbo and its switches instead of the methods")
    parser.add_argument(
        "--against", metavar="NAME", help="the row that wins are counted against (best-of-7, or the first)"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write score against NFE as an image")
    parser.add_argument(
        "--vbench", nargs="+", type=Path, metavar="RESULTS", help="run nothing; total VBench's result files or folders"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.vbench:
        _show_vbench(arguments)
    else:
        _compare(arguments)


def _show_vbench(arguments: argparse.Namespace) -> None:
    from gears_engine.vbench.scores import normalised, read_scores, summary

    if arguments.row or arguments.plot:
        raise InputError("--vbench reads finished results, so it does not go with --row or --plot")
    raw = read_scores(arguments.vbench)
    dimensions = {name: {"raw": score, "normalised": normalised(name, score)} for name, score in raw.items()}
    output.show({**summary(raw), "dimensions": dimensions}, arguments)


def _compare(arguments: argparse.Namespace) -> None:
    if arguments.turbo and (arguments.row or arguments.speed != "exact"):
        raise InputError("--turbo has rows and tiers of its own, so it does not go with --row or --speed")
    rows = dict(map(_parse_row, arguments.row)) if arguments.row else TURBO_ROWS if arguments.turbo else ROWS
    against = arguments.against or ("best-of-7" if "best-of-7" in rows else next(iter(rows)))
    if against not in rows:
        raise InputError(f"--against must be one of {', '.join(map(repr, rows))}")
    items = trials.items(arguments)

    from gears_bench import comparison
    from gears_engine import Engine
    from gears_engine.search.planning import planned_cost

    spec = describe(arguments.model)
    by_speed: dict[str, dict[str, dict[str, Any]]] = {}
    for name, row in rows.items():
        changes = dict(row)
        speed = changes.pop("speed", arguments.speed)
        planned_cost(spec.settings(**at_speed(speed, {**options.settings_from(arguments), **changes})))
        by_speed.setdefault(speed, {})[name] = changes

    samples = {}
    for speed, its_rows in by_speed.items():
        with Engine.from_pretrained(**{**options.engine_from(arguments), "speed": speed}) as engine:
            for name, changes in its_rows.items():
                say(f"Running {name}")
                samples[name] = comparison.measure(engine, items, changes)

    table = comparison.tabulate({name: samples[name] for name in rows}, against)
    setup = {"model": spec.name, "first_seed": arguments.seed, "rows": rows, **engine.environment}
    note = "pairs are a mean and the half-width of its 95% interval"
    output.show({"setup": setup, "searches": len(items), "against": against, "note": note, "quality": table}, arguments)
    if arguments.plot:
        comparison.plot(table, rows, arguments.plot)


def _parse_row(words: list[str]) -> tuple[str, dict[str, Any]]:
    changes: dict[str, Any] = {}
    for word in words[1:]:
        name, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"a row's settings are written SETTING=VALUE, not {word!r}")
        changes[name.replace("-", "_")] = {"true": True, "false": False}.get(value, value)
    return words[0], changes
