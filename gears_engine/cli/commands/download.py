"""Fetch all that a run with these flags needs, so that it needs no network."""

import argparse

from gears_engine.cli import options
from gears_engine.cli.shell import FAILED, say
from gears_engine.core.errors import GearsError, explain
from gears_engine.models.catalog import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_engine(parser)


def run(arguments: argparse.Namespace) -> int:
    from gears_engine.startup import preflight
    from gears_engine.startup.diagnoser_choice import possible_local_mllms
    from gears_engine.startup.needs import Needs, check_own_files
    from gears_engine.startup.plan import choose_reward

    spec = describe(arguments.model)
    settings = options.settings_for(spec, arguments)
    choices = options.choices_from(arguments)
    check_own_files(spec, settings, loras=choices.loras, transformer=choices.transformer, asked=choices.changes)

    local_mllms = possible_local_mllms(choices, spec, settings)
    if len(local_mllms) > 1:
        say(
            f"A run chooses its diagnoser by the memory of its GPU, so all {len(local_mllms)} are fetched. "
            "--mllm-model, here and in the run, names just one."
        )
    reward = choose_reward(choices, spec)
    needs = Needs(spec, settings, reward, transformer=choices.transformer, local_mllms=local_mllms)
    preflight.announce_downloads(preflight.take_inventory(needs))

    status = 0
    for download in needs.downloads():
        try:
            print(f"{download.title:20} {download.fetch()}", flush=True)
        except GearsError as error:
            say(f"No {download.title}: {explain(error)}")
            status = FAILED
    return status
