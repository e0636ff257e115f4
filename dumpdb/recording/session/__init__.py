"""The life of one recording: the launch, the import hook, child processes, messages to the user, and the exit.

Where things are:

    recording_session.py      One recording in one process, from its start to its verdict. Read this first.
    framework_session.py      Connects one framework's adapter to a recorder.
    launch.py                 Starts the program for `dumpdb run`, and sets its exit status.
    startup/sitecustomize.py  Loads dumpdb in a new Python process, before that process's program runs.
    import_hook.py            Calls back when the program has imported a framework.
    directories.py            Claims the recording's directory, and moves all ranks of a job into one directory.
    exits.py                  Calls back when the program ends.

Child processes and ranks:

    child_processes.py        In the parent: patches the functions that start processes, so that children load dumpdb.
    child_environment.py      The environment variables that make a child load dumpdb.
    child_watcher.py          In the child: waits for a sign of training, and then starts a session.
    parent_recording.py       What a child knows about its parent's recording.
    multiprocessing_exits.py  Calls back when a child of `multiprocessing` ends, since it may run no exit handlers.
    peers.py                  Watches the other processes that record into the same directory.

Messages to the user:

    reporter.py               Prints each incident, and the final verdict.
    health_monitor.py         Decides when to run `health` on the running job, and prints its warnings.
    alerts.py                 Hands incidents and warnings to the user's command or function.
    analysis_client.py        Runs `why` and `health` in a subprocess, so that the program never loads DuckDB.
    console.py                Writes to stderr, and words the summary of `health`.
"""
