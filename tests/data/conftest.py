import pytest

from zoo.data import store


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], store._build
    monkeypatch.setattr(store, "_build", lambda *args: calls.append(args) or build(*args))
    return calls
