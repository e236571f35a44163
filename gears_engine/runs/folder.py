"""The writer of a run's folder. It checks first and writes after, so a command that is refused changes nothing."""

from __future__ import annotations

import errno
import functools
import json
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from gears_engine.core.errors import DeviceMemoryError, GearsError, InputError
from gears_engine.core.files import PARTIAL_PATTERN
from gears_engine.core.items import Item
from gears_engine.core.journal import Journal
from gears_engine.core.result import Result
from gears_engine.runs import images, notes, replacements, results
from gears_engine.runs.admission import admit, admit_alone, refuse_foreign_folder, require_current_weights
from gears_engine.runs.identity import Identity
from gears_engine.runs.journal_store import JournalStore
from gears_engine.runs.layout import (
    CANDIDATES,
    FAILURES,
    IMAGES,
    JOBS,
    LATENTS,
    LOCKS,
    STATE,
    VIDEOS,
    Record,
    image_digest,
    is_item_name,
    item_name,
    name_of,
)
from gears_engine.runs.locks import Shard, WriterLock
from gears_engine.runs.manifest import find_manifest, identity_of, new_manifest, read_manifest, write_manifest
from gears_engine.runs.packing import Packed, pack
from gears_engine.runs.status import Outcome, Status, statuses_of
from gears_engine.runs.summary import Summary, summarise
from gears_engine.runs.videos import Videos


class Plan(NamedTuple):
    to_make: list[Item]
    statuses: Counter[Status]


class RunFolder:
    """The only writer of a folder, or of one shard of it. With the same `identity` it carries on where it stopped."""

    def __init__(self, path: Path, identity: Identity | None = None, shard: Shard | None = None) -> None:
        self.path = path
        self._identity = identity or Identity()
        self._shard = shard or Shard()
        self._lock = WriterLock(path, self._shard)
        self._videos = Videos(path)
        self._journals = JournalStore(path)
        self._environment = 0
        self._outcomes: dict[str, Outcome] = {}
        self._images: dict[str, str] = {}
        """The digest of the first frame of each item that has one, finished or not."""
        self._made: set[str] = set()
        """The items that this command has made."""
        self._unasked: set[str] = set()
        """The items in the folder that this command does not ask for."""
        self._has_replaced_lines = False
        """Whether the results hold two lines for some item."""
        self._new_columns: dict[str, Record] = {}
        self._owes_rewrite = False
        """Whether this command added such a line, and so must tidy the results before it ends."""
        try:
            self._open()
        except BaseException as error:
            self._lock.release()
            if isinstance(error, OSError):
                raise InputError(f"cannot write to {path}: {error.strerror or error}") from error
            raise

    def plan(self, items: Iterable[Item]) -> Plan:
        """Of all the `items` that are asked for, those of this shard that are not done."""
        asked = {item_name(item): item for item in items}
        failed = notes.failed_names(self.path)
        self._unasked = (self._outcomes.keys() | failed) - asked.keys()
        statuses = statuses_of(filter(self._shard.owns, asked), self._own_outcomes(), self._videos, failed)
        to_make = [asked[name] for name, status in statuses.items() if status is not Status.DONE]
        if to_make:
            require_current_weights(self.path, read_manifest(self.path))

        for name, status in statuses.items():
            item = asked[name]
            outcome = self._outcomes.get(name)
            if status is Status.DONE:
                self.keep_image(item)  # In case its copy was deleted.
            # An edit to a row's other columns needs no new video.
            if outcome and item.columns and item.columns != outcome.columns:
                self._new_columns[name] = dict(item.columns)

        with self._writing():
            for name in {*self._journals.names(), *failed}:
                if statuses.get(name) is Status.DONE:
                    self._journals.remove(name)
                    notes.remove_failure(self.path, name)
            self._videos.save_notes()
        if not to_make:
            self._accept_plan()
        return Plan(to_make, Counter(statuses.values()))

    def require_admission(self, environment: Record) -> None:
        """Refuse an engine that has other models than made the folder, as far as it can say yet. Writes nothing."""
        admit(self.path, read_manifest(self.path), self._identity.as_loaded(json.loads(json.dumps(environment))))

    def begin(self, environment: Record) -> int:
        """Note what the coming items run on, and return its position in the manifest's `environments`.

        It is refused if it has loaded other models than made the folder.
        """
        environment = json.loads(json.dumps(environment))
        with self._writing(), self._lock.turn_among_shards():
            manifest = admit(self.path, read_manifest(self.path), self._identity.as_loaded(environment))
            environments: list[Record] = manifest["environments"]
            if environment not in environments:
                environments.append(environment)
            write_manifest(self.path, manifest)
        self._accept_plan()
        self._environment = environments.index(environment)
        return self._environment

    def expect(self, item: Item) -> None:
        """Note that an item is on its way, so that removing another does not take their shared image."""
        if item.image is not None:
            self._images[item_name(item)] = item.image.digest

    def keep_image(self, item: Item) -> Item:
        """Copy the item's first frame into the folder, and return the item with that copy."""
        if item.image is None:
            return item
        self.expect(item)
        with self._writing():
            return replace(item, image=images.keep(self.path, item.image))

    def add(self, result: Result | Packed, environment: int | None = None) -> Record:
        """Commit an item, made in `environment` or else in the one begun last."""
        if environment is None:
            environment = self._environment
        record, files = result if isinstance(result, Packed) else pack(result)
        record = {**record, "environment": environment}
        packed = Packed(record, files)
        name = name_of(record)
        with self._writing():
            if name in self._outcomes:
                replacements.save(self.path, packed)
            self._commit(packed)
        self._made.add(name)
        return record

    def fail(self, item: Item, error: Exception, reason: str | None = None) -> None:
        """Record why an item failed, and drop its journal if that may hold the cause."""
        with self._writing():
            notes.write_failure(self.path, item, reason or str(error))
            if not isinstance(error, DeviceMemoryError):
                self._journals.remove(item_name(item))

    def remove(self, names: Collection[str]) -> None:
        """Delete all that the folder has of these items. After a kill, doing it again finishes the work."""
        for name in names:
            if not is_item_name(name):  # It becomes part of paths.
                raise InputError(f"{name!r} is not the name of an item")
        with self._writing():
            self._note_images_of_failures()
            # The lines go first, so that no record is left without its video.
            if any(name in self._outcomes for name in names):
                with self._lock.turn_among_shards():
                    results.rewrite(self.path, {}, without=names)
            for name in names:
                self._remove_files(name)

    def remove_unused_images(self) -> None:
        """Delete the images of no result, failure or expected item. A kill can leave such a one behind."""
        with self._writing():
            self._note_images_of_failures()
            images.remove(self.path, images.digests_in(self.path) - set(self._images.values()))

    def journal(self, item: Item) -> Journal:
        return Journal(self._journals.read(item_name(item)), functools.partial(self.keep, item))

    def drop_journal(self, name: str) -> None:
        """For an item that will not be made again."""
        self._journals.remove(name)

    def keep(self, item: Item, key: str, entry: bytes) -> None:
        """Add to an item's journal."""
        if self._lock.is_in_place():
            self._journals.write(item_name(item), key, entry)

    def summary(self) -> Summary:
        """Of the whole folder or, for a shard, of its part."""
        unasked = set(filter(self._shard.owns, self._unasked))
        return summarise(self._own_outcomes(), made=self._made, unasked=unasked, failed=notes.failed_names(self.path))

    def close(self) -> None:
        try:
            if self._owes_rewrite and self._lock.is_in_place():
                self._rewrite_results()
        finally:
            self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        refuse_foreign_folder(self.path)
        (self.path / LOCKS).mkdir(parents=True, exist_ok=True)
        with self._lock.turn:
            is_alone = self._lock.claim()
            earlier = find_manifest(self.path)
            waiting = replacements.waiting(self.path)
            if is_alone:
                self._read_outcomes()
            if earlier is None:
                manifest = new_manifest(self._identity)
            elif is_alone:
                outcomes = list(self._outcomes.values())
                outcomes += [Outcome.of(packed.record) for packed in waiting]
                manifest = admit_alone(self.path, earlier, self._identity, outcomes)
            else:
                manifest = admit(self.path, earlier, self._identity)

            # The command is admitted, and from here on may write.
            if earlier and identity_of(manifest).changes_from(identity_of(earlier)) and not self._outcomes:
                self._forget_attempts()
            if not identity_of(manifest).has_former_weights:  # Such a run can go on only in its own release.
                write_manifest(self.path, manifest)
            self._lock.mark_folder()
            results.mend_last_line(self.path)
            if is_alone:
                self._remove_partial_files()
        if not is_alone:
            self._read_outcomes()  # Outside the turn, so that many shards can start at once.
        for packed in waiting:
            if self._shard.owns(name_of(packed.record)):
                self._commit(packed)
        if (self.path / VIDEOS).exists():
            tempfile.TemporaryFile(dir=self.path / VIDEOS).close()  # Better to fail now than after the first search.

    def _read_outcomes(self) -> None:
        for record in results.every_record(self.path):
            name = name_of(record)
            self._has_replaced_lines |= name in self._outcomes
            self._outcomes[name] = Outcome.of(record)
            self._note_image(name, image_digest(record))

    def _note_image(self, name: str, digest: str | None) -> None:
        if digest:
            self._images[name] = digest

    def _note_images_of_failures(self) -> None:
        for name, failure in notes.read_failures(self.path).items():
            self._note_image(name, image_digest(failure))

    def _remove_files(self, name: str) -> None:
        self._outcomes.pop(name, None)
        self._made.discard(name)
        self._videos.remove_item(name)
        self._journals.remove(name)
        replacements.remove(self.path, name)
        notes.remove_failure(self.path, name)
        digest = self._images.pop(name, None)
        if digest and digest not in self._images.values():
            images.remove(self.path, {digest})

    def _own_outcomes(self) -> dict[str, Outcome]:
        if self._shard.total == 1:
            return self._outcomes
        return {name: outcome for name, outcome in self._outcomes.items() if self._shard.owns(name)}

    def _accept_plan(self) -> None:
        """Write down what the plan found, now that the command can no longer be refused."""
        with self._writing(), self._lock.turn_among_shards():
            notes.write_unasked(self.path, self._unasked)
        if self._has_replaced_lines or self._new_columns:
            self._rewrite_results()

    def _rewrite_results(self) -> None:
        with self._writing(), self._lock.turn_among_shards():
            results.rewrite(self.path, self._new_columns)
        self._has_replaced_lines = False
        self._owes_rewrite = False
        self._new_columns.clear()

    def _commit(self, packed: Packed) -> None:
        """The videos come first and the line last. After a kill, doing it all again is harmless."""
        name = name_of(packed.record)
        earlier_videos = self._outcomes[name].checksums if name in self._outcomes else {}
        for path, content in packed.files.items():
            self._videos.write(path, content, earlier_videos)
        with self._lock.turn_among_shards():
            results.append(self.path, packed.record)
            self._videos.save_notes()
        if earlier_videos:
            self._has_replaced_lines = True
            self._owes_rewrite = True
            obsolete = {path: checksum for path, checksum in earlier_videos.items() if path not in packed.files}
            self._videos.remove_candidates(name, obsolete)
        outcome = Outcome.of(packed.record)
        self._outcomes[name] = outcome
        replacements.remove(self.path, name)
        notes.remove_failure(self.path, name)
        if outcome.is_unguided():
            self._journals.retain(name)
        else:
            self._journals.remove(name)

    def _forget_attempts(self) -> None:
        self._journals.clear()
        for name in notes.failed_names(self.path):
            notes.remove_failure(self.path, name)

    def _remove_partial_files(self) -> None:
        for place in (".", VIDEOS, f"{CANDIDATES}/*", f"{LATENTS}/*", IMAGES, JOBS, FAILURES, STATE):
            for partial in self.path.glob(f"{place}/{PARTIAL_PATTERN}"):
                partial.unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Writing creates any folder that is missing, so it must not start if the run's own has gone."""
        try:
            self._require_in_place()
            yield
            self._require_in_place()
        except OSError as error:
            cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror or error
            raise GearsError(
                f"cannot write to {self.path}: {cause}. Finished items are kept, and the same command goes on from them"
            ) from error

    def _require_in_place(self) -> None:
        if not self._lock.is_in_place():
            raise GearsError(
                f"{self.path} was moved or deleted during the run. "
                "If it was moved, run the same command with its new place as --out"
            )
