"""Runs a failing step again: the replay buffer, snapshots, and the isolation of a replay from the job."""
