"""Tools that some tests need. `.ci/run` installs them all, so there a missing one is a failure."""

import importlib
import os

import pytest


def missing(reason):
    if os.environ.get("NORMFOLD_ALL_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        return missing(f"needs {module}: {error}")
