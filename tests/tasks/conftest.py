"""A test that takes `url` runs on SQLite and, under `make test-full`, on a real PostgreSQL."""

import pytest

from tests.support.postgresql import PostgreSQL


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.full)])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/tasks.sqlite"
    return request.getfixturevalue("postgresql").new_database()
