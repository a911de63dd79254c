import pytest

from routes import Knobs


@pytest.fixture(scope="session")
def tensorrt_knobs(shared_data):
    return Knobs.from_json((shared_data / "tensorrt-11.3-knobs.json").read_text())
