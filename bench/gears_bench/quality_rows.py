"""The rows of `gears-bench quality`: which there are, and which engine runs each."""

import argparse
from typing import Any

from gears_engine.cli import options
from gears_engine.cli.shell import say
from gears_engine.core import parsers
from gears_engine.core.errors import InputError
from gears_engine.core.plugins import is_reference, label_of
from gears_engine.core.settings import TURBO, Settings, at_speed
from gears_engine.models.catalog import describe

Row = dict[str, Any]
"""The settings that a row changes."""
Rows = dict[str, Row]

_REFERENCES = ("best-of-7", "best-of-7, expanded")

ROWS: Rows = {
    "one sample": {"method": "base"},
    **{f"best-of-{n}": {"method": "best-of-n", "population": n} for n in (2, 4, 7, 10)},
    "GEARS": {"method": "gears"},
    "GEARS, 3 drafts": {"method": "gears", "population": 3, "keep": 2},
    "GEARS, 9 drafts": {"method": "gears", "population": 9},
    "GEARS, no diagnosis": {"method": "gears", "diagnosis": False},
    **{f"GEARS, {name}": {"method": "gears", "edit_sampler": name} for name in ("ma-sde", "ma-sde-integrated", "sde")},
    "GEARS, paper's loop": {"method": "gears", "loop": "paper"},
    "one sample, expanded": {"method": "base", "expand_prompt": True},
    "best-of-7, expanded": {"method": "best-of-n", "population": 7, "expand_prompt": True},
    "GEARS, expanded": {"method": "gears", "expand_prompt": True},
    **{
        f"{title}, budget {budget}": {"method": method, "budget": budget}
        for method, title in (("dlbs", "DLBS"), ("evosearch", "EvoSearch"), ("imagery", "ImagerySearch"))
        for budget in (400, 700, 1000)
    },
}
TURBO_ROWS: Rows = {
    "exact": {},
    "one sample": {"method": "base"},
    "exact, 17 steps": {"steps": 17, "repair_steps": "nearest"},
    "exact, 2 drafts": {"population": 2, "keep": 2},
    **{f"skip {count} steps": {"skip_steps": count} for count in (2, 4)},
    "reuse guidance": {"reuse_guidance": TURBO["reuse_guidance"]},
    "progressive": {"progressive": True},
    "tiny decoder": {"tiny_decoder": True},
    "turbo": {"speed": "turbo"},
    "turbo, skip 2 steps": {"speed": "turbo", "skip_steps": 2},
}


def chosen_rows(arguments: argparse.Namespace) -> tuple[Rows, list[str]]:
    """The rows to run, and those of them with which all are paired. A bad row is refused here."""
    usual_references = list(_REFERENCES)
    if arguments.turbo:
        if arguments.row or arguments.speed != "exact":
            raise InputError("--turbo has rows and tiers of its own, so it does not go with --row or --speed")
        rows = _those_that_can_run(TURBO_ROWS, arguments)
    elif arguments.row:
        rows = dict(map(_parse_row, arguments.row))
        if len(rows) < len(arguments.row):
            raise InputError("each --row needs a name of its own")
    elif is_reference(arguments.method):
        rows = _around_own_method(arguments)
        usual_references = []
    elif arguments.diagnosis is False:  # Whoever asks for that expects no MLLM to be loaded.
        unexpanded = {name: row for name, row in ROWS.items() if "expand_prompt" not in row}
        rows = _those_that_can_run(unexpanded, arguments)
    else:
        rows = _those_that_can_run(ROWS, arguments)

    usual = [name for name in usual_references if name in rows]
    references = arguments.against or usual or [next(iter(rows))]
    if not rows.keys() >= set(references):
        raise InputError(f"--against must be one of {', '.join(map(repr, rows))}")
    return rows, references


def engines_for(rows: Rows, arguments: argparse.Namespace) -> list[tuple[dict[str, Any], Rows]]:
    """The keywords of each engine that is needed, and the changes to them for each row that it runs."""
    from gears_engine.search.planning import planned_cost

    rows_by_engine: dict[tuple[str, bool], Rows] = {}
    needs_diagnoser = False
    for name, row in rows.items():
        settings = settings_of(row, arguments)
        needs_diagnoser |= planned_cost(settings).mllm_calls > 0
        what_it_loads = (row.get("speed", arguments.speed), settings.tiny_decoder)
        rows_by_engine.setdefault(what_it_loads, {})[name] = _changes(row, arguments)

    # An engine that expands prompts has a diagnoser, whatever its method. Each row says whether it expands.
    shared = options.engine_from(arguments) | {"expand_prompt": needs_diagnoser}
    engines = []
    for (speed, tiny_decoder), its_rows in rows_by_engine.items():
        engines.append((shared | {"speed": speed, "tiny_decoder": tiny_decoder}, its_rows))
    return engines


def settings_of(row: Row, arguments: argparse.Namespace) -> Settings:
    spec = describe(arguments.model)
    changes = options.settings_from(arguments) | _changes(row, arguments)
    speed = row.get("speed", arguments.speed)
    return spec.settings(**at_speed(speed, changes, spec.defaults))


def _changes(row: Row, arguments: argparse.Namespace) -> Row:
    changes = {"expand_prompt": bool(arguments.expand_prompt), **row}
    changes.pop("speed", None)
    # The values of --set belong to --method, so a row with another method does not get them.
    if arguments.set:
        has_that_method = row.get("method", arguments.method) == arguments.method
        shared_values = _by_name(arguments.set) if has_that_method else {}
        changes["set"] = shared_values | row.get("set", {})
    return changes


def _those_that_can_run(rows: Rows, arguments: argparse.Namespace) -> Rows:
    """The standard rows suit most models, and one that does not is no fault of the user's."""
    from gears_engine.search.planning import planned_cost

    refusals = {}
    for name, row in rows.items():
        try:
            planned_cost(settings_of(row, arguments))
        except InputError as error:
            refusals[name] = error
    if len(refusals) == len(rows):
        raise next(iter(refusals.values()))
    for name, refusal in refusals.items():
        say(f"Leaving out {name}: {refusal}")
    return {name: row for name, row in rows.items() if name not in refusals}


def _around_own_method(arguments: argparse.Namespace) -> Rows:
    """Best-of-N comes first, with as many samples as the user's method could have paid for."""
    from gears_engine.search.planning import fitted, planned_cost

    own = {"method": arguments.method}
    one_sample = {"method": "base"}
    own_passes = planned_cost(fitted(settings_of(own, arguments))).nfe
    sample_passes = planned_cost(settings_of(one_sample, arguments)).nfe
    samples = max(1, own_passes // sample_passes)
    rivals: Rows = {
        f"best-of-{samples}": {"method": "best-of-n", "population": samples},
        "one sample": one_sample,
        "GEARS": {"method": "gears"},
    }
    return _those_that_can_run(rivals, arguments) | {label_of(arguments.method): own}


def _parse_row(words: list[str]) -> tuple[str, Row]:
    row: Row = {}
    for word in words[1:]:
        name, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"a row's settings are written SETTING=VALUE, not {word!r}")
        if name == "set":
            row["set"] = row.get("set", {}) | _by_name([value])
        else:
            row[name.replace("-", "_")] = {"true": True, "false": False}.get(value, value)
    return words[0], row


def _by_name(assignments: list[str]) -> dict[str, Any]:
    try:
        return dict(parsers.assignments(assignments))
    except ValueError as error:
        raise InputError(f"set {error}") from None
