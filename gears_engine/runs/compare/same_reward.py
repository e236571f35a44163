"""Whether two runs' scores are on one scale."""

from gears_engine.runs.identity import Source
from gears_engine.runs.layout import Record
from gears_engine.runs.manifest import identity_of

_USUAL_WEIGHTS = [1.0, 1.0, 1.0]


def reward_change(manifest: Record, reference: Record) -> str | None:
    """In words, how a run's totals differ in kind from the reference's. A reward of weight 0 plays no part."""
    ours = identity_of(manifest)
    theirs = identity_of(reference)
    if _parts(manifest) or _parts(reference):
        is_same = _has_same_steering(manifest, reference)
    else:
        is_same = ours.source("reward").change_from(theirs.source("reward")) is None
    if not is_same:
        our_name = ours.source("reward").name
        their_name = theirs.source("reward").name
        if our_name == their_name:
            return f"the code or the weights of {our_name} differ"
        return f"{their_name} and {our_name}"

    if ours.source("reward_template").change_from(theirs.source("reward_template")):
        return "the reward's templates differ"
    our_weights = ours.settings.get("reward_weights", _USUAL_WEIGHTS)
    their_weights = theirs.settings.get("reward_weights", _USUAL_WEIGHTS)
    if our_weights != their_weights:
        return f"reward_weights {their_weights} and {our_weights}"
    return None


def is_same_score(name: str, manifest: Record, reference: Record) -> bool:
    """Two runs may each record a reward under one label, and yet have run other code."""
    for label, part in _parts(reference).items():
        is_its_score = name == label or name.startswith(f"{label}.")
        if is_its_score and _parts(manifest).get(label, {}).get("known_by") != part["known_by"]:
            return False
    return True


def _parts(manifest: Record) -> dict[str, Record]:
    """Those of a combination, by label. Empty for a single reward."""
    for environment in manifest["environments"]:
        described = environment.get("reward") or {}
        if described.get("class") == "CombinedReward":
            return described["parts"]
    return {}


def _has_same_steering(manifest: Record, reference: Record) -> bool:
    unmatched = _steering(reference)
    for weight, names in _steering(manifest):
        match = next((other for other in unmatched if other[0] == weight and other[1] & names), None)
        if match is None:
            return False
        unmatched.remove(match)
    return not unmatched


def _steering(manifest: Record) -> list[tuple[float, set[str]]]:
    """The weight of each reward that has one, and all that it is known by."""
    parts = _parts(manifest)
    if parts:
        return [(part["weight"], {part["known_by"]}) for part in parts.values() if part["weight"]]
    return [(1.0, _known_by(identity_of(manifest).source("reward")))]


def _known_by(source: Source) -> set[str]:
    contents = {each for each in (source.fingerprint, source.revision) if each}
    return contents or {str(source.name)}
