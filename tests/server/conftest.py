import pytest

from tests.support.served import Gate, served, small_engine


@pytest.fixture(scope="package")
def gated_engine():
    gate = Gate()
    with small_engine(diagnoser=gate) as engine:
        yield engine, gate


@pytest.fixture
def engine(gated_engine):
    return gated_engine[0]


@pytest.fixture
def gate(gated_engine):
    _, gate = gated_engine
    gate.reset()
    return gate


@pytest.fixture
def server(engine, gate, tmp_path):
    with served(engine, tmp_path / "jobs") as server:
        yield server


@pytest.fixture(scope="module")
def shared_server(gated_engine, tmp_path_factory):
    """For requests that start no job."""
    with served(gated_engine[0], tmp_path_factory.mktemp("jobs")) as server:
        yield server
