"""Runs one target under atheris. To repeat a failure: python -m tests.fuzz.engine TARGET FILE"""

import random
import sys

import atheris

with atheris.instrument_imports(include=["dumpdb.formats", "dumpdb.listening", "dumpdb.query.notation"]):
    from tests.fuzz.mutation import rearranged
    from tests.fuzz.targets import TARGETS, v2_file_set


def mutate_file_set(data, max_bytes, seed):
    return rearranged(data, random.Random(seed))[:max_bytes] if seed % 3 else atheris.Mutate(data, max_bytes)


target = TARGETS[sys.argv[1]]
mutator = {"custom_mutator": mutate_file_set} if target is v2_file_set else {}
atheris.Setup([sys.argv[0], *sys.argv[2:]], target, **mutator)
atheris.Fuzz()
