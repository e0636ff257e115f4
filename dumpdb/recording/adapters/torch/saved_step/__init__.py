"""Saves a PyTorch step, and puts it back.

Where things are:

    source.py        Describes segments and snapshots as the plain data of a saved step.
    random_state.py  The random number generators as plain data.
    loading.py       Loads a saved state into modules, optimizers, schedulers and loss scalers.
    restoring.py     The PyTorch part of `dumpdb.restore`.
    selections.py    The indices with which a step takes rows from a larger tensor.
    datasets.py      Reads rows of today's datasets.
    single_rank.py   Runs one rank of a distributed job without the others.
"""
