import io
import json
import sys
import unicodedata

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from gears_engine import InputError
from gears_engine.core import picture_decoding
from gears_engine.core.pictures import Picture
from gears_engine.prompts import ImageRules, read_items, unique

RED = Picture.of(np.full((4, 6, 3), (255, 0, 0), np.uint8))
BLUE = Picture.of(np.full((4, 6, 3), (0, 0, 255), np.uint8))
ROWS = [{"prompt": "a cat", "image": "photos/red.png"}, {"prompt": "a dog", "image": None}]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    RED.pil().save(tmp_path / "photos/red.png")
    BLUE.pil().save(tmp_path / "photos/blue.png")
    return tmp_path


def save_rows(path, rows):
    cells = [list(rows[0]), *[[value or "" for value in row.values()] for row in rows]]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for line in cells:
            workbook.active.append(line)
        workbook.save(path)
    elif path.suffix in (".json", ".jsonl"):
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    else:
        path.write_text("\n".join(("," if path.suffix == ".csv" else "\t").join(line) for line in cells))
    return str(path)


@pytest.mark.parametrize("ending", ["csv", "tsv", "txt", "json", "jsonl", "xlsx", "parquet"])
def test_an_image_lies_relative_to_its_file_in_every_format(folder, ending):
    file = save_rows(folder / f"prompts.{ending}", ROWS)
    for source in (file, str(folder)):
        items = read_items(source, seed=1, videos_per_prompt=2)
        assert [item.image for item in items] == [RED, RED, None, None]
        assert not any(item.columns for item in items)
    assert [item.image for item in read_items(file, 1, images=ImageRules(default=BLUE))] == [RED, BLUE]


def test_on_standard_input_it_lies_relative_to_the_current_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(ROWS).encode())))
    assert read_items("-", 1)[0].image == RED


def test_other_names_absolute_paths_and_backslashes_serve(folder):
    rows = [
        {"prompt": "a", "Image Path": r"photos\red.png"},
        {"prompt": "b", "first_frame": f" {folder}/photos/blue.png"},
    ]
    assert [item.image for item in read_items(save_rows(folder / "p.json", rows), 1)] == [RED, BLUE]


@pytest.mark.parametrize(("on_disk", "written"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_accent_finds_its_file_in_either_spelling(folder, on_disk, written):
    RED.pil().save(folder / unicodedata.normalize(on_disk, "café.png"))
    rows = [{"prompt": "a", "image": unicodedata.normalize(written, "café.png")}]
    assert read_items(save_rows(folder / "p.csv", rows), 1)[0].image == RED


@pytest.mark.parametrize("name", ["imgae", "Photo", "image_name", "image_url", "file_name", "start frame"])
def test_images_in_a_column_of_a_similar_name_are_never_silently_left_out(folder, name):
    def read(cells, **rules):
        file = save_rows(folder / "p.csv", [{"prompt": "a cat", **cells}])
        return read_items(file, 1, images=ImageRules(**rules))[0]

    with pytest.raises(InputError, match=f"line 2: the column '{name}' seems to name an image"):
        read({name: "photos/red.PNG"})
    assert read({name: "photos/red.png"}, is_read=False).columns == {name: "photos/red.png"}
    assert read({name: "photos/red.png", "image": "photos/blue.png"}).image == BLUE
    assert read({name: "clip.mp4", "note": "photos/red.png"}).image is None


def test_a_data_sets_embedded_pictures_are_read_only_for_a_model_that_takes_them(folder):
    rows = [
        {"caption": "a cat", "image": {"bytes": RED.file_bytes(), "path": "lost.png"}},
        {"caption": "a dog", "image": {"bytes": None, "path": "photos/blue.png"}},
    ]
    file = save_rows(folder / "set.parquet", rows)
    assert [(item.image, item.columns) for item in read_items(file, 1)] == [(RED, {}), (BLUE, {})]
    text_only = ImageRules(is_read=False, refuses_column=True)
    assert [(item.image, item.columns) for item in read_items(file, 1, images=text_only)] == [(None, {})] * 2


def test_content_tells_items_apart_and_each_file_is_decoded_once(folder, monkeypatch):
    Image.open(folder / "photos/red.png").save(folder / "photos/copy.bmp")
    names = ["red.png", "copy.bmp", "blue.png", "red.png", "red.png"]
    file = save_rows(folder / "p.csv", [{"prompt": "a cat", "image": f"photos/{name}"} for name in names])
    decoded = []
    decode = picture_decoding.decode
    monkeypatch.setattr(picture_decoding, "decode", lambda *given: decoded.append(given) or decode(*given))
    assert [item.image for item in unique(read_items(file, 1))] == [RED, BLUE]
    assert len(decoded) == 3


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"image": "photos/gone.png"}, "gone.png does not exist"),
        ({"image": "p.jsonl"}, "is not a JPEG"),
        ({"image": "https://example.invalid/a.png"}, "not a URL"),
        ({"image": ["photos/red.png"]}, "the path of one file"),
        ({"img": "photos/red.png", "first_frame": "photos/blue.png"}, "given twice"),
    ],
)
def test_a_bad_image_is_refused_with_its_line(folder, cells, cause):
    file = save_rows(folder / "p.jsonl", [ROWS[0], {"prompt": "a dog", **cells}])
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read_items(file, 1)
