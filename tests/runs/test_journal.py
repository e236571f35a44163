"""What a journal's keys depend on, and what they do not."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest

from gears_engine import Case, Diagnosis, Item, Scores, Settings
from gears_engine.core.journal import Journal
from gears_engine.core.pictures import Picture
from gears_engine.core.work import BatchKey, Conditioning, GuidedStep, Noising, Rollout
from gears_engine.models.catalog import describe
from gears_engine.runs import journal
from gears_engine.sampling.growth import Growth
from gears_engine.sampling.solvers import Step
from gears_engine.search.planning import fitted

STEPS = [Step(0, 999, 1.0, -1.0, 0.5, 0.5, 0.0, 0.25), Step(1, 500, 1.0, -0.5, 0.0, 1.0, 0.0, 0.0)]
SETTINGS = fitted(Settings(negative_prompt="dull"))
ENVIRONMENT = {
    "speed": "exact",
    "fingerprints": {"model": "weights", "transformer": None},
    "loras": [{"file": "/home/me/style.safetensors", "sha256": "style", "scale": 1.0}],
    "diagnoser": {"class": "ChatDiagnoser", "url": "http://here/v1", "model": "vlm"},
}


def guided(steps=STEPS, guidance=(SETTINGS.guidance, SETTINGS.guidance), passes=(2, 2)):
    return list(map(GuidedStep, steps, guidance, passes))


class Device:
    token_limit = 512

    def __init__(self):
        self.asked = []

    async def rollout(self, rollout, keep):
        self.asked.append(rollout.name)
        keep(np.ones(100, np.float32))

    async def restore(self, values, rollout):
        assert values.tolist() == [1] * 100

    async def diagnose(self, case):
        self.asked.append("diagnosis")
        return Diagnosis("a cat, sharp")

    async def expand(self, prompt, seed, image):
        self.asked.append("expansion")
        return Diagnosis("a cat at dusk")


@pytest.fixture
def asked(monkeypatch):
    """Makes four requests with a journal of `entries`, and returns the names of those that it did not answer."""
    monkeypatch.setattr(journal, "WORTH_FLOPS", 0)

    async def requests(entries, parent=None, settings=SETTINGS, spec=None, **environment):
        device = Device()
        with ThreadPoolExecutor(1) as writer:
            executor = journal.JournaledExecutor(
                device,
                Journal(dict(entries), entries.__setitem__),
                writer,
                spec=spec or describe("mini"),
                environment=ENVIRONMENT | environment,
                item=Item("a cat", 1),
                settings=settings,
            )
            first = Rollout(
                name="parent",
                state=None,
                noisings=[Noising(0.0, 1.0, 7)],
                steps=guided(guidance=[settings.guidance] * 2),
                key=8,
                conditioning=Conditioning("a cat", settings.negative_prompt),
                batch_key=BatchKey.of(settings),
            )
            state = await executor.rollout(replace(first, **parent or {}))
            await executor.rollout(replace(first, name="child", state=state))
            await executor.diagnose(Case("a cat", "a cat", "mq", Scores(1, 2, 3, 6), None, 9))
            await executor.expand("a cat", 10)
        return device.asked

    return lambda *arguments, **changes: asyncio.run(requests(*arguments, **changes))


def test_keys_stay_the_same_until_their_version_is_raised(asked):
    entries = {}
    asked(entries)
    assert (journal.KEY_VERSION, [key[:8] for key in entries]) == (2, ["f07c1ad8", "c30a253b", "6de1d56d", "d8b75250"])


@dataclass(frozen=True, init=False)
class LaterSettings(Settings):
    a_new_field: int = 3


@pytest.mark.parametrize(
    "change",
    [
        {"spec": replace(describe("mini"), source="/another/install")},
        {"settings": LaterSettings(negative_prompt="dull", checkpoints=SETTINGS.checkpoints)},
        {"parent": {"rank": 5}},
        {"loras": [{"file": "/moved/style.safetensors", "sha256": "style", "scale": 1.0}]},
        {"diagnoser": {"class": "ChatDiagnoser", "url": "http://there/v1", "model": "vlm"}},
        {"device": "another GPU"},
    ],
)
def test_entries_outlast_new_fields_and_moves(asked, change):
    entries = {}
    asked(entries)
    assert asked(entries, **change) == []


@pytest.mark.parametrize(
    "change",
    [
        {"speed": "fast"},
        {"loras": []},
        {"loras": [{"sha256": "retrained", "scale": 1.0}]},
        {"loras": [{"sha256": "style", "scale": 0.5}]},
        {"loras": [{"sha256": "style", "scale": 1.0, "experts": [1]}]},
        {"fingerprints": {"model": "weights", "transformer_2": "a fine-tune"}},
        {"fingerprints": {"model": "other weights"}},
        {"fingerprints": {"model": "weights", "transformer": "a fine-tune"}},
        {"settings": replace(SETTINGS, guidance=2)},
        {"settings": replace(SETTINGS, negative_prompt="blurry")},
        {"settings": replace(SETTINGS, size=(480, 832))},
        {"settings": replace(SETTINGS, frames=5)},
    ],
)
def test_another_generator_repeats_all_that_depends_on_pixels(asked, change):
    entries = {}
    asked(entries)
    assert asked(entries, **change) == ["parent", "child", "diagnosis"]


@pytest.mark.parametrize(
    "change",
    [
        {"conditioning": Conditioning("a dog", "dull")},
        {"key": 9},
        {"conditioning": Conditioning("a cat", "dull", Picture.of(np.zeros((16, 16, 3), np.uint8)))},
        {"batch_key": BatchKey.of(SETTINGS, expert=1)},
        {"growth": Growth(SETTINGS.geometry, keep=1.0, low_std=0.1, high_std=0.9, key=3)},
        {"steps": guided(passes=[2, 1])},
        {"steps": guided(guidance=[SETTINGS.guidance, 2.0])},
        {"noisings": [Noising(0.0, 1.0, 6)]},
        {"steps": guided([STEPS[0]._replace(d=0.5), STEPS[1]])},
    ],
)
def test_another_parent_repeats_its_child(asked, change):
    entries = {}
    asked(entries)
    assert asked(entries, parent=change) == ["parent", "child"]


@pytest.mark.parametrize("change", [{"eta": 0.9}, {"tiny_decoder": True}, {"progressive": True, "grow_at": 0.9}])
def test_settings_that_change_what_the_mllm_sees_repeat_the_diagnosis(asked, change):
    entries = {}
    asked(entries)
    assert asked(entries, settings=SETTINGS.changed(**change)) == ["diagnosis"]


def test_another_mllm_is_asked_again(asked):
    entries = {}
    asked(entries)
    assert asked(entries, diagnoser={"model": "another"}) == ["diagnosis", "expansion"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry[:-9],
        lambda entry: bytes(len(entry)),
        lambda entry: entry[: len(entry) // 2].ljust(len(entry), b"\0"),
        lambda entry: entry.replace(b"cat", b"rat").replace(b"\x80\x3f", b"\x80\x3e", 1),
    ],
)
def test_a_damaged_entry_is_made_again(asked, damage):
    entries = {}
    everything = asked(entries)
    assert asked({key: damage(entry) for key, entry in entries.items()}) == everything
