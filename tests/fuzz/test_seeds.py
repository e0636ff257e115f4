"""Each fuzz target holds on its seeds and on some mutations of them, with no need of atheris."""

import random
from pathlib import Path

import pytest

from tests.fuzz.mutation import rearranged
from tests.fuzz.seeds import seeds
from tests.fuzz.targets import TARGETS, v2_file_set


@pytest.mark.parametrize("target", TARGETS)
def test_target_holds(target):
    rng = random.Random(0)
    found = seeds(target)
    assert len(found) >= 5
    for seed in filter(None, found):
        TARGETS[target](seed)
        offset = rng.randrange(len(seed))
        TARGETS[target](seed[:offset] + rng.randbytes(1) + seed[offset + 1 :])
        if TARGETS[target] is v2_file_set:
            v2_file_set(rearranged(seed, rng))


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("failures").iterdir()), ids=lambda path: path.stem)
def test_an_input_that_the_fuzzer_has_found_holds(path):
    TARGETS[path.name.partition("-")[0]](path.read_bytes())
