"""One recording from start to end: the launch, the import hook, child processes and the analysis process."""
