"""The recorder: watches a training program from inside its process, and writes a recording that dumpdb can ingest.

It never changes the job, unless the user asks it to stop a spoiled one. It imports no framework that the program has
not imported, and never DuckDB. It measures a few numbers in every step, and when one is NaN or infinite it runs that
step again with every op measured.

Where things are:

    adapter.py      The protocol between a framework's adapter and the core (all other files). Read this first.
    adapters/       One package for each framework. docs/adapters.md says how to write one.
    recorder.py     Receives each segment from an adapter, and passes it through the next four packages.
    metrics/        The numbers of each step, and the triggers that they set off.
    incidents/      Groups triggers into episodes and incidents, follows loss spikes, and decides when to replay.
    replay/         The replay buffer, the search for the failing step, and the sandbox that a replay runs in.
    saved_step/     Saves a failing step, and puts it into today's program for `dumpdb replay`.
                    step_contents.py declares what it holds.
    trace/          The ops of a replayed step, the samples in its tensors, and the writers of a recording's files.
    session/        The life of a recording: launch, directory, child processes, messages and exit.
    hooks/          Patches and signal handling that the program does not notice.
    coordinator.py  Agreement between the ranks of a distributed job.
    ranks.py        This process's rank, from the launcher's environment variables or the process group.
    settings.py     The user's options, and the memory limits that follow from them.

Terms:

    variable   A tensor that outlasts a step: a weight, a buffer or a part of an optimizer's state.
    bad        NaN or infinite. A job is *spoiled* while a variable is bad, or if bad values have halted its training.
    segment    A part of the program's execution that can be replayed from the variables alone. It holds at most one
               training step; an evaluation, or the code between two steps, can be a segment too.
    vitals     The numbers that are stored for every step: loss, learning rate and the norms of each variable.
    reading    One value of a metric, such as one step's loss or a scalar that the program reads from a tensor.
    survey     A step in which the statistics of the layers' activations are measured as well.
    snapshot   A copy of the variables at one moment. A *partial snapshot* leaves out the large variables, and reads
               the program's own instead, so it is valid only until the next update.
    window     A snapshot and the segments that ran after it: all that a replay of those segments needs.
    trace      The ops of a replayed step, with statistics of their outputs. Written to disk, it is a *run*.
    trigger    A symptom in one segment, such as a NaN loss.
    episode    Consecutive steps or readings with the same trigger.
    incident   An episode that is reported to the user. Later episodes with the same cause count as its repeats.
    gap        Something that the recorder could not see. A recording with a gap never counts as healthy.
    journal    The file of a process's events: its start, incidents, gaps and end.
"""
