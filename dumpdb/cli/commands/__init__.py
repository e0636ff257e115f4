"""The commands of `dumpdb`. Each has a file of its own name, except those that come from tfdbg's analyzer:

    lt, pt, ev        tensors_lt_pt_ev.py
    ni, li, lo, path  graph_ni_li_lo_path.py
    ls, ps            source_ls_ps.py

To add a command, list it in `COMMANDS_BY_TASK` in cli/app.py, which imports its module on first use.
The first sentence of its docstring is its summary in `dumpdb --help`.
"""
