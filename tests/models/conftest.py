import pytest

from tests.support.families import later_wan


@pytest.fixture
def tiny(tmp_path_factory):
    """Gives the shared folder of a tiny Wan2.2 or distilled model, by its kind."""
    return lambda kind, **shape: later_wan(kind, tmp_path_factory, **shape)
