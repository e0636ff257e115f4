"""Nothing that was released may go or change. released_interface.json lists it.

In the listing a list may grow at its end, an object may gain keys, and any other value stays as it is.
To list a release, unpack it and run: PYTHONPATH=RELEASE python tests/project/test_released_interface.py
"""

import inspect
import json
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import click
import duckdb
import pytest

import dumpdb
import dumpdb.compat
from dumpdb.cli import cli
from tests import support

LISTING = Path(__file__).with_name("released_interface.json")
PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__len__", "__getitem__")
# A macro's defaults cannot be read from the catalogue, so each call gives only what is required.
MACRO_CALLS = {
    "find": "FROM find()",
    "passes": "SELECT passes('has_nan', d) AS passes FROM data d",
    "rel_timestamps": "FROM rel_timestamps('log:0')",
    "transitive_inputs": "FROM transitive_inputs('log')",
    "transitive_recipients": "FROM transitive_recipients('log')",
}


def interface(scratch):
    causes, path = support.unpacked("causes"), scratch / "dump.duckdb"
    roots = [causes / "log_of_zero", causes / "no_bad_values"]
    roots.append(support.unpacked("debugger_v2") / "dumps" / "train_full_health")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dumpdb.DumpdbWarning)
        db = dumpdb.ingest(roots, database=path, jobs=1)
        return {
            "names": names(dumpdb, constructors=False) | names(dumpdb.compat, constructors=True),
            "results": {call: shape(result) for call, result in results(db, roots[0], scratch).items()},
            "commands": commands(),
            "statuses": statuses(path, roots[0], scratch),
            "sql": sql(path),
        }


def signature(function):
    def text(parameter):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        return stars + parameter.name + ("" if parameter.default is parameter.empty else f"={parameter.default!r}")

    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    by_name = [each for each in parameters if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    return {
        "positional": [text(each) for each in parameters if each not in by_name],
        "keywords": dict.fromkeys(map(text, by_name), True),
        "required": " ".join(each.name for each in parameters if text(each) == each.name),
    }


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("dumpdb")


def kinds(cls):
    """What `isinstance` and `except` can ask for."""
    exported = [getattr(dumpdb, name) for name in dumpdb.__all__]
    known = [list, str, tuple, Mapping, Exception, LookupError, ValueError, UserWarning, *exported]
    return {base.__name__: True for base in known if inspect.isclass(base) and issubclass(cls, base)}


def members(cls):
    own = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    return {
        name: signature(member) if callable(member := getattr(cls, name)) else "attribute"
        for name in sorted(own)
        if name in PROTOCOLS or not name.startswith("_")
    }


def names(module, constructors):
    found = {}
    own = [name for name, thing in vars(module).items() if name[0] != "_" and (name.isupper() or is_ours(thing))]
    for name in getattr(module, "__all__", own):
        thing, key = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(thing):
            found |= names(thing, constructors)
        elif inspect.isclass(thing):
            found[key] = kinds(thing)
            if constructors and not issubclass(thing, Exception):
                found[f"{key}()"] = signature(thing)
            if key.count(".") <= 2:  # A submodule repeats the classes of its package.
                found |= {f"{key}.{member}": facts for member, facts in members(thing).items()}
        else:
            found[key] = signature(thing) if callable(thing) else repr(thing)
    return found


def results(db, root, scratch):
    one, v2 = {"dump": "log_of_zero"}, {"dump": "train_full_health"}
    why, diff, tree = db.why(**one), db.diff("log_of_zero@0", "log_of_zero@2"), db.list_inputs("log", **one)
    node, datum = db.node_info("log", **one), db.find(**one)[0]
    traced = db.node_info("log_prob", traceback=True, **v2)
    file = db.list_source(**v2)[0].file_path
    dump_dir = dumpdb.compat.DebugDumpDir(str(sorted(root.glob("*/"))[0]))
    return {
        "ingest": db,
        "ingest.ingested[0]": db.ingested[0],
        "info": db.info(),
        "problems": db.problems(),
        "find": db.find(**one),
        "find[0]": datum,
        "list_tensors": db.list_tensors(**one),
        "tensor_dumps": db.tensor_dumps("log", **one),
        "gradients": db.gradients(**one),
        "view_tensor": (view := db.view_tensor("log", **one)),
        "view_tensor.statistics": view.statistics,
        "evaluate": db.evaluate("`log:0`", **one),
        "transitive_inputs": (inputs := db.transitive_inputs("log", **one)),
        "transitive_inputs[0]": inputs[0],
        "transitive_recipients": db.transitive_recipients("log", **one),
        "node_info": node,
        "node_info[0].inputs[0]": node[0].inputs[0],
        "node_info[0].recipients[0]": node[0].recipients[0],
        "node_info[0].dumps[0]": node[0].dumps[0],
        "node_info(traceback)": traced,
        "node_info(traceback)[0].traceback[0]": traced[0].traceback[0],
        "list_inputs": tree,
        "list_inputs.roots[0]": tree.roots[0],
        "list_outputs": db.list_outputs("log", **one),
        "shortest_path": db.shortest_path("log", "loss", **one),
        "list_source": db.list_source(**v2),
        "print_source": db.print_source(file, **v2),
        "print_source(tensors)": db.print_source(file, tensors=True, **v2),
        "why": why,
        "why[0]": why[0],
        "why.path": why.path,
        "why.growth": why.growth,
        "why(healthy)": db.why(dump="no_bad_values"),
        "diff": diff,
        "diff[0]": diff[0],
        "diff.unpaired": diff.unpaired,
        "export": db.export(scratch / "tables", **one),
        "export_npy": db.export_npy(scratch / "arrays", node_names="log$", **one),
        "DebugDumpDir": dump_dir,
        "DebugDumpDir.core_metadata": dump_dir.core_metadata,
        "DebugDumpDir.dumped_tensor_data[0]": dump_dir.dumped_tensor_data[0],
    }


def shape(result):
    """Leaves out where the class is defined, which is free to change."""
    public = {*getattr(result, "__dict__", ()), *members(type(result))}
    return {
        "is": kinds(type(result)),
        "has": {name: True for name in sorted(public) if not name.startswith("_")},
        "columns": list(result if isinstance(result, Mapping) else getattr(result, "columns", ())),
    }


def commands():
    found = {f"alias {alias}": name for alias, name in cli.long_names.items()}
    for name, command in {"dumpdb": cli, **cli.commands}.items():
        context = click.Context(command, **cli.context_settings)
        parameters = command.get_params(context)
        found[name] = {
            "arguments": [usage(each, context) for each in parameters if isinstance(each, click.Argument)],
            "required": sum(each.required for each in parameters),
        }
        for option in parameters:
            if isinstance(option, click.Option):
                found |= {f"{name} {flag}": usage(option, context) for flag in option.opts + option.secondary_opts}
    return dict(sorted(found.items()))


def usage(parameter, context):
    default = parameter.get_default(context)
    is_flag = getattr(parameter, "is_flag", False)
    facts = {
        "takes": "nothing" if is_flag else parameter.type.name,
        # Releases of click differ in how they spell the lack of a default.
        "default": default if isinstance(default, str | int | float) and default is not False else None,
        "many": parameter.multiple or parameter.nargs != 1,
    }
    extras = {"variable": parameter.envvar, "choices": dict.fromkeys(getattr(parameter.type, "choices", ()), True)}
    return facts | {name: value for name, value in extras.items() if value}


def statuses(path, root, scratch):
    def status(*arguments, db=path):
        return support.run_cli(*arguments, "--db", db).exit_code

    damaged = shutil.copytree(root, scratch / "damaged")
    next(damaged.rglob("log_0_*")).write_bytes(b"")
    with mock.patch.object(dumpdb.Database, "info", side_effect=KeyboardInterrupt):
        interrupted = status("info")
    return {
        "find, a finding": status("find", "--dump", "log_of_zero"),
        "find --check, a finding": status("find", "--check", "--dump", "log_of_zero"),
        "find --check, none": status("find", "--check", "--dump", "no_bad_values"),
        "why --check, a finding": status("why", "--check", "--dump", "log_of_zero"),
        "why --check, none": status("why", "--check", "--dump", "no_bad_values"),
        "diff --check, a finding": status("diff", "--check", "log_of_zero@0", "log_of_zero@2"),
        "ingest --strict, a loss": status("ingest", "--strict", "--jobs", 1, damaged, db=scratch / "damaged.duckdb"),
        "bad usage": status("find", "--no-such-flag"),
        "no such dump": status("find", "--dump", "absent"),
        "no database": status("info", db=scratch / "absent.duckdb"),
        "interrupted": interrupted,
    }


def sql(path):
    """As stock DuckDB sees the file. Tables and views are not told apart."""
    with duckdb.connect(str(path), read_only=True) as connection:

        def public(columns, catalogue):
            query = f"SELECT {columns} FROM {catalogue}() WHERE NOT internal AND coalesce(comment, '') NOT LIKE ?"
            return sorted(connection.execute(query, ["Internal%"]).fetchall())

        def columns(query):
            return [f"{name} {kind}" for name, kind, *_ in connection.execute(f"DESCRIBE {query}").fetchall()]

        tables = sorted(public("table_name", "duckdb_tables") + public("view_name", "duckdb_views"))
        found = {name: columns(f"FROM {name}") for (name,) in tables}
        found["filters.name"] = {name: True for name, *_ in sorted(connection.execute("FROM filters").fetchall())}
        for name, parameters in public("function_name, parameters", "duckdb_functions"):
            result = columns(MACRO_CALLS[name]) if name in MACRO_CALLS else []
            found[f"{name}()"] = {"parameters": parameters, "columns": result}
        return found


def breaks(released, present, place=""):
    if isinstance(released, dict) and isinstance(present, dict):
        for key, value in released.items():
            here = f"{place} {key}".strip()
            yield from breaks(value, present[key], here) if key in present else [f"{here} is gone"]
    elif isinstance(released, list) and isinstance(present, list) and len(present) >= len(released):
        for position, value in enumerate(released):
            yield from breaks(value, present[position], f"{place}[{position}]")
    elif released != present and not (isinstance(present, int) and place.endswith("required") and present < released):
        yield f"{place} was {released!r} and is {present!r}"


def test_all_that_was_released_is_still_there(tmp_path):
    assert list(breaks(json.loads(LISTING.read_text()), interface(tmp_path))) == []


@pytest.mark.parametrize(
    ("present", "is_break"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a, b=1, new=0, *, newer=0, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, True),
        (lambda a, b=1, *, new, c=2: None, True),
        (lambda a, b=0, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda renamed, b=1, *, c=2: None, True),
        (lambda a, b=1: None, True),
    ],
)
def test_only_additions_are_allowed(present, is_break):
    assert any(breaks(signature(lambda a, b=1, *, c=2: None), signature(present))) == is_break


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sections = [
            f'"{name}": {{\n' + ",\n".join(f"  {json.dumps(key)}: {json.dumps(facts[key])}" for key in facts) + "\n}"
            for name, facts in interface(Path(directory)).items()
        ]
    LISTING.write_text("{\n" + ",\n".join(sections) + "\n}\n")
