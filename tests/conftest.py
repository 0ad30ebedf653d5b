import pytest

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the fault trials at full size")
