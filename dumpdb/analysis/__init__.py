"""The analyses behind the commands `why`, `health` and `diff`, in one package each, and that of loss spikes.

`why`, `spike` and `health` are answered by the SQL library, and their packages turn its rows into answers and
sentences. `diff` also does arithmetic on tensor values, which is in Python. tensorboard.py exports their results.
"""
