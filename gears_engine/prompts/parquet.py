"""Parquet files, as pandas and Hugging Face's datasets write them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gears_engine.core.errors import InputError
from gears_engine.prompts.fields import image_rank, layout_of, meaning_of
from gears_engine.prompts.rows import Row, row_of, too_many_videos
from gears_engine.prompts.text import with_line_feeds

_BATCH_ROWS = 1024


def parquet_rows(file: str, room: int, with_pictures: bool) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        # Given a name and not a file, pyarrow would take one such as s3://a for an address.
        with Path(file).open("rb") as stream, ParquetFile(stream) as parquet:
            if parquet.metadata.num_rows > room:
                raise too_many_videos(file)
            # A data set's pictures and videos are large, and no record could hold them.
            names = [
                column.name
                for column in parquet.schema_arrow
                if meaning_of(column.name) or "binary" not in str(column.type)
            ]
            binary_names = [name for name in parquet.schema_arrow.names if name not in names]
            pictures = [name for name in binary_names if with_pictures and image_rank(name) is not None]
            layout = layout_of(names, file)
            batches = parquet.iter_batches(_BATCH_ROWS, columns=names + pictures, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                values = [with_line_feeds(value) if type(value) is str else value for value in map(record.get, names)]
                embedded = {name: _picture(record[name]) for name in pictures if _picture(record[name])}
                if embedded or any(value not in (None, "") for value in values):
                    row = row_of(values, layout, f"{file}, row {number}")
                    row.others.update(embedded)
                    yield row
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read as Parquet ({error})") from error


def _picture(value: Any) -> Any:
    """Hugging Face's datasets store an image as its file's `bytes` or, without those, its `path`."""
    if isinstance(value, dict):
        return value.get("bytes") or value.get("path")
    return value
