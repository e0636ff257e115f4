"""Asks `why` about the dumps of benchmarks/causes, whose causes are known by construction."""

import json

import pytest

from benchmarks.causes.truth import assert_explains
from tests import support

CAUSES = support.unpacked("causes")
TRUTHS = json.loads((CAUSES / "manifest.json").read_text())


@pytest.mark.parametrize("name", TRUTHS)
def test_why_names_the_cause(name):
    assert_explains(support.ingest(CAUSES / name).why(), TRUTHS[name])
