import pytest

from tests.verbs import demo_model


@pytest.fixture(scope="session")
def model():
    return demo_model()
