"""Saves what a failing step began from, and puts it back into a program for `dumpdb replay` and `dumpdb.restore`.

The package replay/ runs a step again inside the job, with the job's own code. A *saved step* outlasts the job, so that
today's code can run it. ../step_contents.py says what it holds, and docs/recording-format.md describes its files.

In the job:

    saver.py       Chooses the steps to save, and keeps within the budget.
    program.py     Notes the command line, the source files and the random seeds of the program.
    files.py       Writes and reads the JSON file and the safetensors files.

In a later program:

    injection.py   Follows today's program under `dumpdb replay`, and ends it after the saved step.
    locations.py   Finds the lines of the recorded program in today's source.
    batches.py     Gives the saved batches to today's loaders.
    rows.py        Compares a saved batch with the same rows of today's dataset.
    feeds.py       Gives the step the saved tensors that came from no loader.
    matching.py    Pairs saved variables with today's, and merges hyperparameters.
    variables.py   Decides which value each of today's variables gets.
    findings.py    What a replay has matched and what it has not, for the command that started it.

Each adapter has a subpackage of the same name, for the framework's own objects.
"""
