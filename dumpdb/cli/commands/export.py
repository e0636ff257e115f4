"""`dumpdb export`, which writes tables and tensors for other tools."""

from typing import Any

import click

from dumpdb.cli import options
from dumpdb.cli.app import cli
from dumpdb.cli.output import print_answer
from dumpdb.database import Database


@cli.command()
@click.argument("directory", metavar="[DIR]", required=False)
@click.option(
    "--as",
    "kind",
    type=click.Choice(["parquet", "npy"]),
    default="parquet",
    show_default=True,
    help="Write tables as Parquet, or tensor values as .npy files.",
)
@click.option("--partition", is_flag=True, help="Split the table `data` into DIR/data/dump=NAME/run=N/data.parquet.")
@click.option(
    "--tensorboard",
    metavar="DIR",
    help="Write the vitals as scalars, and incidents and warnings as text, for TensorBoard.",
)
@options.tensor_selection
@options.rows_in_scope
def export(
    directory: str | None,
    kind: str,
    partition: bool,
    tensorboard: str | None,
    db: Database,
    output_format: str,
    dump: str | None,
    run: int | None,
    **selection: Any,
) -> None:
    """Write the tables as Parquet, tensors as .npy files, or a training for TensorBoard.

    Each table becomes DIR/<table>.parquet. For Parquet, DIR may be an s3://, gs:// or hdfs:// URL.

    With --as npy, the options of lt select the tensors, and DIR/tensors.csv lists the tensor in each file.
    """
    if (directory is None) == (tensorboard is None):
        raise click.UsageError("Give either DIR, or --tensorboard DIR.")
    if tensorboard is not None and (kind == "npy" or partition or run is not None or any(selection.values())):
        raise click.UsageError("Only --dump narrows --tensorboard. Leave out the other options.")
    if kind == "npy" and partition:
        raise click.UsageError("--partition is for Parquet. Leave it out with --as npy.")
    db.refresh()
    if directory is None:
        print_answer(db.export_tensorboard(str(tensorboard), dump=dump), output_format)
    elif kind == "npy":
        written = db.export_npy(directory, dump=dump, run=run, **selection)
        print_answer(written, output_format, ["file", "run", "tensor_name", "dtype", "shape"])
    elif any(selection.values()):
        raise click.UsageError("Only --dump and --run narrow the tables. Add --as npy to export chosen tensors.")
    else:
        print_answer(db.export(directory, partition=partition, dump=dump, run=run), output_format)
