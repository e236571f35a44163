"""First frames through the command: what is refused, what a folder keeps, and what counts as the same item."""

import json

import numpy as np
import pytest
from PIL import Image

from gears_engine.core.pictures import Picture
from gears_engine.runs.results import read_results
from tests.support.scripted_runs import World, files_in
from tests.support.wan import edit_json, tiny_photo


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    edit_json(world.model / "model_index.json", expand_timesteps=True)
    world.photo = tmp_path / "photo.png"
    tiny_photo().save(world.photo)
    return world


def test_an_image_is_known_by_its_content(world, tmp_path):
    assert world.generate("a cat", "--image", world.photo) == 0
    tiny_photo().save(tmp_path / "renamed.bmp")
    assert (world.generate("a cat", "--image", tmp_path / "renamed.bmp"), world.searched) == (0, [])

    tiny_photo(seed=1).save(world.photo)
    assert (world.generate("a cat", "--image", world.photo), world.searched) == (0, ["a cat"])
    assert (world.generate("a cat"), world.searched) == (0, ["a cat"])
    assert len(world.records()) == 3


def test_the_folder_keeps_the_file_and_an_upright_preview_and_mends_them(world, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    phone = tmp_path / "phone.jpg"
    tiny_photo(1200, 900).save(phone, exif=exif)
    world.generate("a cat", "a dog", "--image", phone)

    image = next(read_results(world.out))["image"]
    assert (image["name"], image["width"], image["height"]) == ("phone.jpg", 900, 1200)
    assert (world.out / image["file"]).read_bytes() == phone.read_bytes()
    assert Image.open(world.out / image["preview"]).size == (576, 768)
    kept = files_in(world.out / "images")
    assert len(kept) == 2

    (world.out / image["file"]).write_bytes(b"damaged")
    (world.out / image["preview"]).unlink()
    assert (world.generate("a cat", "a dog", "--image", phone), world.searched) == (0, [])
    assert files_in(world.out / "images") == kept


def test_an_image_that_is_edited_during_the_run_fails_only_its_own_item(world, tmp_path):
    tiny_photo(seed=1).save(tmp_path / "later.png")
    (tmp_path / "p.csv").write_text("prompt,image\none,photo.png\ntwo,later.png\nthree,photo.png\n")
    world.before_search = lambda item: [tiny_photo(seed=2).save(tmp_path / name) for name in ("later.png", "photo.png")]
    assert (world.generate("--prompts", tmp_path / "p.csv"), world.searched) == (1, ["one", "three"])
    assert "later.png has changed" in world.messages


def test_videos_that_follow_their_image_are_not_mixed_with_cropped_ones(world):
    assert world.generate("text alone") == 0
    assert world.generate("text alone", "--size=832x480") == 0
    assert world.generate("a cat", "--image", world.photo) == 0
    assert world.generate("a cat", "--image", world.photo, "--size=832x480") == 2
    assert "size_follows_image was True, not False" in world.messages
    assert world.generate("text alone", "--size=832x480") == 0


@pytest.mark.parametrize(
    ("model", "rows", "flags", "cause"),
    [
        ("wan-1.3b", "prompt\na", ["--image=photo.png"], "wan-1.3b takes no image"),
        ("wan-1.3b", "prompt,image\na,photo.png", [], "line 2: wan-1.3b takes no image"),
        ("wan2.2-i2v-a14b", "prompt,image\na,photo.png\nb,", [], "line 3: wan2.2-i2v-a14b starts from an image"),
        ("wan2.2-5b", "prompt\na", ["--image=gone.png"], "gone.png does not exist"),
        ("wan2.2-5b", "prompt\na", ["--image=p.csv"], "is not a JPEG"),
    ],
)
def test_an_image_that_does_not_suit_is_refused_before_anything_is_made(world, monkeypatch, model, rows, flags, cause):
    monkeypatch.chdir(world.home)
    (world.home / "p.csv").write_text(rows)
    assert world.generate("--prompts=p.csv", f"--model={model}", *flags) == 2
    assert cause in world.messages
    assert not world.out.exists()


def test_a_run_from_before_images_goes_on_with_its_column_and_its_turbo(world, tmp_path):
    edit_json(world.model / "model_index.json", expand_timesteps=False)
    (tmp_path / "p.csv").write_text("prompt,image\none,\n")
    world.generate("--prompts", tmp_path / "p.csv", "--speed=turbo", "--no-progressive", "--no-tiny-decoder")
    manifest = json.loads((world.out / "run.json").read_text())
    del manifest["image_column"]
    for name in ("progressive", "tiny_decoder", "keep_latents", "time_limit", "timesteps", "set"):
        manifest["settings"].pop(name, None)
    (world.out / "run.json").write_text(json.dumps(manifest))

    (tmp_path / "p.csv").write_text("prompt,image\none,\ntwo,a note\n")
    assert (world.generate("--prompts", tmp_path / "p.csv", "--speed=turbo"), world.searched) == (0, ["two"])
    assert list(read_results(world.out))[1]["columns"] == {"image": "a note"}
    assert world.generate("--prompts", tmp_path / "p.csv", "--speed=turbo") == 0


def test_a_dry_run_gives_each_images_size(world, capsys):
    Picture.of(np.zeros((300, 400, 3))).pil().save(world.home / "wide.png")
    Picture.of(np.zeros((300, 300, 3))).pil().save(world.home / "square.png")
    (world.home / "p.csv").write_text("prompt,image\na,wide.png\nb,wide.png\nc,square.png\nd,\n")
    assert world.generate("--prompts", world.home / "p.csv", "--model=wan2.2-5b", "--dry-run") == 0
    assert "2 at 1088x800, 1 at 960x928, 1 at 1280x704" in capsys.readouterr().out
