"""Decodes what the files of a Debugger V2 dump say. Nothing here depends on what infer/ deduces from them.

Most records repeat an earlier one but for their time, tensor ids and values. The repeated part is called a
*template*. It is parsed once, and the rest is taken from the bytes in bulk with NumPy.

    records.py            Splits a file into TFRecords, checks them, and skips damage.
    modes.py              The values that each tensor debug mode records.
    traces.py             The file of traces.
    execution_log.py      The file of executions.
    execution_fields.py   Separates an execution's tensor ids and values from its template.
    plain_fields.py       Reads in C the records that have no template.
    definitions.py        The four files that describe the program.
    graph_records.py      The file of graphs.
    stacks.py             The files of source code and stack frames.
    variable_names.py     Reads a variable's name from a line of source code.
    tensor_lookup.py      Finds one tensor again, to load its values.
"""
