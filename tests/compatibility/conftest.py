from pathlib import Path

import pytest

from tests.docs.user import new_user


@pytest.fixture
def run():
    with new_user(Path(__file__).with_name("db674ce") / "examples") as run:
        yield run
