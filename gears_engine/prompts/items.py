"""From rows to the items that a run makes."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from gears_engine.core.errors import InputError
from gears_engine.core.items import MAX_SEED, Item, checked_seed, seed_for
from gears_engine.core.pictures import Picture
from gears_engine.prompts.fields import VBENCH_PROMPT, VIDEOS_PER_PROMPT, listed
from gears_engine.prompts.images import ImageRules, NamedImage, open_images, take_image
from gears_engine.prompts.rows import MAX_ITEMS, Row, parse_seed, parse_video_count, too_many_videos, trimmed
from gears_engine.prompts.sources import read_rows
from gears_engine.prompts.text import name_of

log = logging.getLogger(__name__)

_ANY_IMAGES = ImageRules()


def read_items(
    source: str, seed: int | None, videos_per_prompt: int = 1, images: ImageRules = _ANY_IMAGES
) -> list[Item]:
    """The items of a file, a folder or, for `-`, standard input. Each has a seed.

    `seed` and `videos_per_prompt` are for rows that have none. With no seed at all, it follows from the prompt.
    """
    _check_defaults(seed, videos_per_prompt)
    rows = _rows(source, room=MAX_ITEMS // videos_per_prompt, with_pictures=images.is_read)
    items = _expand(rows, seed, videos_per_prompt, images)
    names = dict.fromkeys(name for item in items for name in item.columns)
    unused = [name for name in names if name not in (VBENCH_PROMPT, VIDEOS_PER_PROMPT)]
    if unused:
        log.info("These columns are kept in the results, and have no effect on the videos: %s", listed(unused))
    return items


def read_prompts(source: str) -> list[Item]:
    """One item for each row of a source, which has a seed only if its row does."""
    return [_item(row, default_seed=lambda _: None) for row in _rows(source, room=MAX_ITEMS)]


def items_from_texts(
    texts: Iterable[str], seed: int | None, videos_per_prompt: int = 1, images: ImageRules = _ANY_IMAGES
) -> list[Item]:
    _check_defaults(seed, videos_per_prompt)
    rows = [Row(f"prompt {number}", {"prompt": trimmed(text)}, {}) for number, text in enumerate(texts, 1)]
    return _expand(rows, seed, videos_per_prompt, images)


def unique(items: Iterable[Item]) -> list[Item]:
    """The first of each set of equal items, in order. Items may share an id only if they share the prompt."""
    kept = list(dict.fromkeys(items))
    prompts: dict[str, str] = {}
    for item in kept:
        if item.id is None:
            continue
        first = prompts.setdefault(item.id, item.prompt)
        if first != item.prompt:
            raise InputError(
                f"the id {item.id[:80]!r} is given to two prompts, {first[:80]!r} and {item.prompt[:80]!r}"
            )
    return kept


def _check_defaults(seed: int | None, videos_per_prompt: int) -> None:
    """A bad default is not the fault of the first row that uses it."""
    checked_seed(seed)
    if videos_per_prompt < 1:
        raise InputError(f"videos per prompt must be at least 1, not {videos_per_prompt}")


def _rows(source: str, room: int, with_pictures: bool = False) -> Iterator[Row]:
    row = None
    for row in read_rows(source, room, with_pictures):
        yield row
    if row is None:
        raise InputError(f"{name_of(source)} holds no prompts")


def _expand(rows: Iterable[Row], seed: int | None, videos_per_prompt: int, images: ImageRules) -> list[Item]:
    # All are counted before any is multiplied, since one row can ask for millions.
    firsts: list[Item] = []
    named_images: dict[int, NamedImage] = {}
    counts = []
    total = 0
    for row in rows:
        image = _named_image(row, images)
        if image:
            named_images[len(firsts)] = image
        item = _item(row, default_seed=seed_for if seed is None else lambda _: seed, image=images.default)
        count = item.columns.get(VIDEOS_PER_PROMPT, videos_per_prompt)
        total += count
        if total > MAX_ITEMS:
            raise too_many_videos(row.place)
        if _seeds(item, count)[-1] > MAX_SEED:
            raise InputError(f"{row.place}: a seed must be at most {MAX_SEED}, and that of its last video would not be")
        firsts.append(item)
        counts.append(count)

    # Decoding is slow, so it waits until all else in the rows has passed.
    pictures = open_images(list(named_images.values()))
    for position, image in named_images.items():
        firsts[position] = replace(firsts[position], image=pictures[image.source])

    items = []
    for first, count in zip(firsts, counts, strict=True):
        items.append(first)
        for later in _seeds(first, count)[1:]:
            items.append(replace(first, seed=later))
    return items


def _seeds(first: Item, count: int) -> range:
    assert first.seed is not None
    return range(first.seed, first.seed + count)


def _named_image(row: Row, rules: ImageRules) -> NamedImage | None:
    try:
        return take_image(row, rules)
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None


def _item(row: Row, default_seed: Callable[[str], int | None], image: Picture | None = None) -> Item:
    fields = row.fields
    columns = row.others
    try:
        if VBENCH_PROMPT in fields:
            columns[VBENCH_PROMPT] = Item(fields[VBENCH_PROMPT]).prompt  # It is held to the rules of a prompt.
        if VIDEOS_PER_PROMPT in fields:
            columns[VIDEOS_PER_PROMPT] = parse_video_count(fields[VIDEOS_PER_PROMPT])
        return Item(
            prompt=fields["prompt"],
            seed=parse_seed(fields["seed"]) if "seed" in fields else default_seed(fields["prompt"]),
            id=fields.get("id"),
            negative_prompt=fields.get("negative_prompt"),
            columns=columns,
            image=image,
        )
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None
