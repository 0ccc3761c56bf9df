import pytest

from tests.cuda.simulator import simulated_driver


@pytest.fixture(scope="module")
def gpu():
    with simulated_driver() as api:
        yield api
