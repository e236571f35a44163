"""From what a user gives as a reward to the object that scores."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gears_engine.core.errors import InputError
from gears_engine.mini import MiniReward
from gears_engine.models import videoalign
from gears_engine.rewards import identity_on_disk, plugin_references, recorded_name, resolve_reward
from gears_engine.weights.fingerprint import reward_fingerprint
from tests.support.plugins import ColourReward
from tests.support.videoalign import save_tiny_videoalign


def loaded(source):
    return source.fetch().load(torch.device("cpu"), torch.float32, on_host=False)


@pytest.mark.parametrize(
    ("reward", "default", "repository"),
    [
        (None, None, videoalign.DEFAULT_SOURCE),
        (None, "some/default", "some/default"),
        ("some/other", "mini", "some/other"),
        (None, "mini", None),
        ("mini", "some/default", None),
        (Path("mini"), None, "mini"),
    ],
)
def test_the_users_choice_comes_before_the_models_and_a_path_is_never_a_name(reward, default, repository):
    assert resolve_reward(reward, default=default).repository == repository


def test_a_built_in_reward_and_a_users_object_need_no_files_and_no_memory():
    own = ColourReward()
    assert loaded(resolve_reward(own)) is own
    assert isinstance(loaded(resolve_reward("mini")), MiniReward)
    for source in (resolve_reward(own), resolve_reward("mini")):
        assert source.device_bytes(torch.float32) == 0
        assert source.fetch().identity() == {}


def test_a_folder_is_loaded_with_its_template_and_known_by_its_content(tmp_path):
    folder, template = save_tiny_videoalign(tmp_path)
    source = resolve_reward(folder, template=template)
    assert isinstance(loaded(source), videoalign.VideoAlign)
    assert source.fetch().identity() == {"revision": None, "fingerprint": reward_fingerprint(folder)}


def test_a_reward_is_named_and_identified_without_torch():
    program = """
import sys
from gears_engine.rewards import identity_on_disk, recorded_name
assert recorded_name(["mini"]) == "mini" and recorded_name("some/other") == "some/other"
assert identity_on_disk(["videoalign", "siglip:0", "mini"])["fingerprint"]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("siglip:1", "siglip"),
        ("videoalign", videoalign.DEFAULT_SOURCE),
        (["mini", "siglip:0"], "mini:1 + siglip:0"),
        (("mini", 0.5), "mini:0.5"),
        (["lab/own.py:sharp:-2.5e-1", ("some/other", 2)], "own.py:sharp:-0.25 + some/other:2"),
        ("package.module:inf", "package.module:inf"),
    ],
)
def test_a_weight_follows_the_last_colon_and_nothing_is_imported_to_read_it(choice, name):
    assert recorded_name(choice) == name


def test_only_a_checkpoint_hides_a_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("siglip", "videoalign", "tuned:2"):
        Path(folder).mkdir()
    Path("videoalign/model_config.json").write_text("{}")
    assert recorded_name("siglip") == "siglip"
    assert recorded_name("videoalign") == str(tmp_path / "videoalign")
    assert recorded_name("tuned:2") == str(tmp_path / "tuned:2")
    assert plugin_references(["siglip", "a.py:b:0", "tuned:2"]) == ["a.py:b"]


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("mini:0", "weight is not 0"),
        ([], "at least one reward"),
        ([("mini", float("nan"))], "must be finite"),
        ("mini:1e999", "must be finite"),
        (["mini", None], "a reward must be a name"),
        ("", "a reward must be a name"),
        ("sigilp", "must be videoalign, siglip"),
        ("siglip:0,5", "must be videoalign, siglip"),
        ("lab/own.py", "named as FILE.py:NAME"),
        ({"mini": 1}, "a reward must be a name"),
        (ColourReward, "not a class"),
        (lambda video: 1, r"called with \(video, prompt, fps\)"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(choice, cause):
    with pytest.raises(InputError, match=cause):
        resolve_reward(choice)


OWN = """
def function(video, prompt, fps): return 1
def other(video, prompt, fps): return 2
class Plain:
    def score(self, video, prompt, fps): return 3
class OnDevice:
    def __init__(self, device): self.device = device
    def score(self, video, prompt, fps): return len(self.device.type) + 1
instance = Plain()
class Needy(Plain):
    def __init__(self, path): pass
class Short:
    def score(self, video, prompt): pass
class Mute: pass
async def later(video, prompt, fps): pass
number = 5
"""


def test_a_users_function_class_or_object_loads_by_name_and_is_known_by_its_code(tmp_path):
    for folder, text in (("here", OWN), ("moved", OWN), ("edited", OWN.replace("return 1", "return 7"))):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "own.py").write_text(text)

    names = ("function", "Plain", "OnDevice", "instance")
    rewards = [loaded(resolve_reward(f"{tmp_path}/here/own.py:{name}")) for name in names]
    assert [reward.score(None, "", 8) for reward in rewards] == [1, 3, 4, 3]

    for beside in ([], ["siglip:0"]):
        references = ("here/own.py:function", "moved/own.py:function", "edited/own.py:function", "here/own.py:other")
        here, moved, edited, other = (identity_on_disk([f"{tmp_path}/{each}", *beside]) for each in references)
        assert here == moved
        assert here not in (edited, other)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Needy", "no argument but `device`.*path"),
        ("Short", "too many positional"),
        ("Mute", "without a score method"),
        ("later", "not an async one"),
        ("number", "not of type int"),
    ],
)
def test_a_plug_in_that_cannot_score_is_refused_before_anything_loads(tmp_path, name, cause):
    (tmp_path / "own.py").write_text(OWN)
    with pytest.raises(InputError, match=cause):
        resolve_reward(["mini", f"{tmp_path}/own.py:{name}"]).fetch()


def test_a_combination_is_known_by_its_parts_and_weights_in_any_order(tmp_path):
    folder, template = save_tiny_videoalign(tmp_path)
    choice = [folder, "mini:0.5"]
    source = resolve_reward(choice, template=template)
    assert identity_on_disk(choice) == source.fetch().identity() == identity_on_disk(choice[::-1])
    assert identity_on_disk(choice) != identity_on_disk([folder, "mini:0.25"])
    assert source.device_bytes(torch.float32) == resolve_reward(folder).device_bytes(torch.float32)
    assert source.list_files().total_bytes == resolve_reward(folder).list_files().total_bytes > 0
