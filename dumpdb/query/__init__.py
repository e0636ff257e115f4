"""Implements the methods of Database that query the views and macros of sql/, load tensor values or export.

Connections and results:

    session.py        `Session`, a DuckDB connection with query helpers, and `Scope`, the chosen dump and run.
    rows.py           `Row` and `Answer`, which queries return.
    datum.py          `Datum`, a row of the table `data` that can load its tensor.
    cells.py          Formats values for text tables, CSV and JSON.
    arrow_columns.py  Converts Arrow columns to Python values.

Analyses in stages:

    stages.py         Reads the stages of `why` and `health` from the SQL library.
    stage_runner.py   Runs those that are needed, side by side.

Searches:

    info.py           Lists the dumps and their problems.
    find.py           Turns the filters of `find` and `list_tensors` into SQL.
    matches.py        Fetches the rows that those filters select, in pages if there are many.
    lookup.py         Finds one tensor by its name.
    gradients.py      Finds the gradients of variables.

Graph and source code:

    graph.py          Finds a node by its name, and all the nodes upstream or downstream of it.
    node_info.py      Describes one node, for `ni`.
    walks.py          Trees of inputs or outputs, and shortest paths, for `li`, `lo` and `path`.
    source_code.py    Source files and stack traces, for `ls`, `ps` and `ni -t`.

Tensor values:

    tensor_loader.py  Reads one tensor from the dump, and verifies its checksum.
    bulk_loader.py    Reads many small tensors at once, for `diff`.
    tensor_view.py    Loads a tensor or a slice together with its statistics, for `pt`.
    array_stats.py    Computes those statistics from a NumPy array.
    notation.py       Parses the slices and ranges that users type.
    expressions.py    Evaluates a Python expression over tensors, for `ev`.

Export:

    parquet.py        Writes the tables as Parquet files.
    destinations.py   Moves those files into a local directory or an object store.
    npy.py            Writes tensors as .npy files.
"""
