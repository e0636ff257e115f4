"""Measures dumpdb against TensorFlow's reader and against reading the files, and prints Markdown tables."""

import argparse
import compileall
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import page_cache, recorder_cost, recorder_memory, stream_cost
from benchmarks.diff_time import time_diff
from benchmarks.health.long_recording import STEPS, VARIABLES
from benchmarks.markdown import duration, hardware, median, megabytes, peak, print_table, ratio
from benchmarks.processes import PROJECT, Measurement, dumpdb, measure, module, require
from benchmarks.workloads import HERE, PLANTED_FAULT, WORKLOADS, Workload

Row = dict[str, str]
JSONL = ("--format", "jsonl")


@dataclass
class Benchmark:
    options: argparse.Namespace
    scratch: Path

    def root_of(self, name: str) -> Path:
        return WORKLOADS[name].generated(self.options.data.resolve(), self.options.tensorflow_python)

    def database_of(self, name: str) -> Path:
        (self.scratch / name).mkdir(exist_ok=True)
        return self.scratch / name / "dump.duckdb"

    def prepare(self, root: Path) -> None:
        """Sets the cache just before a timed side, since some machines drop idle pages within minutes."""
        if self.options.cold:
            page_cache.evict(root)
        else:
            page_cache.read_everything(root)

    def load_program(self) -> None:
        """Ingests a small dump, so that dumpdb's own code is in the cache, as TensorFlow's is after its import."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as directory:
            shutil.unpack_archive(PROJECT / "examples" / "train.tar.gz", directory, filter="data")
            dumpdb(Path(directory, "dump.duckdb"), "ingest", Path(directory, "train"))

    def on_new_database(self, database: Path, root: Path, *arguments: object) -> Measurement:
        """Times a command that takes `root` as its last argument, on a new database."""
        database.unlink(missing_ok=True)
        self.prepare(root)
        self.load_program()
        return dumpdb(database, *arguments, root)

    def command(self, database: Path, *arguments: object) -> Measurement:
        dumpdb(database, *arguments)  # Brings all that the command reads into the cache.
        return median([dumpdb(database, *arguments) for _ in range(self.options.repeats)])

    def call(self, database: Path, name: str) -> Measurement:
        process = module("benchmarks.api_calls", database, name, self.options.repeats)
        result = json.loads(process.output)
        require(result["rows"], f"The call {name} gave no rows.")
        return replace(process, seconds=result["seconds"])

    def why(self, database: Path) -> Measurement:
        why = self.command(database, "why", *JSONL)
        verdict = [row["node_name"] for row in rows_of(why)[:1]]
        require(verdict == [PLANTED_FAULT], f"why blames {verdict}, and not {PLANTED_FAULT}.")
        return why

    def compare(self, workload: Workload) -> tuple[Row, list[Row]]:
        """Measures a workload, and returns its row of the main table and its rows of later commands."""
        root, database = self.root_of(workload.name), self.database_of(workload.name)
        files, nbytes = page_cache.read_everything(root)
        floors, totals, references = [], [], []
        findings = []

        def floor_side() -> None:
            self.prepare(root)
            started = time.perf_counter()
            page_cache.read_everything(root)
            floors.append(Measurement(time.perf_counter() - started))

        def dumpdb_side() -> None:
            find = self.on_new_database(database, root, "find", *JSONL, "--from")
            totals.append(replace(find, output=""))
            findings.append(fingerprint(tuple(row[key] for key in workload.identity) for row in rows_of(find)))

        def tensorflow_side() -> None:
            if len(references) < self.options.tensorflow_repeats:
                self.prepare(root)
                process = measure(self.options.tensorflow_python, HERE / workload.reader, root)
                result = json.loads(process.output)
                references.append(Measurement(result["seconds"], process.peak_bytes))
                findings.append(fingerprint(map(tuple, result["found"])))

        sides = [tensorflow_side, dumpdb_side, floor_side]
        for repeat in range(self.options.repeats):
            print(f"{workload.name}: round {repeat + 1} of {self.options.repeats}", file=sys.stderr)
            for side in sides:
                side()
            sides.reverse()
        counts = [count for count, _ in findings]
        require(len(set(findings)) == 1, f"{workload.name}: the readers found different tensors, {counts} of them.")
        require(counts[0], f"{workload.name}: no bad tensor was found. Delete {root} to have it generated again.")

        floor, total, reference = median(floors), median(totals), median(references) if references else None
        row = {
            "workload": workload.name,
            "files": f"{files:,}",
            "size": megabytes(nbytes),
            "bad tensors": f"{counts[0]:,}",
            "floor": duration(floor),
            "TensorFlow": duration(reference),
            "dumpdb": duration(total),
            "TensorFlow ÷ dumpdb": ratio(reference, total),
            "dumpdb's peak": peak(total),
            "TensorFlow's peak": peak(reference) if reference else "-",
        }
        return row, [] if self.options.cold else self.later(workload.name, reference)

    def later(self, name: str, reference: Measurement | None) -> list[Row]:
        root, database, timed = self.root_of(name), self.database_of(name), {}
        if name == "steps10":
            timed["`why`"] = self.why(database)
            timed["`why`, in process"] = self.call(database, "why")
        if name in ("steps100", "v2x10"):
            timed["second `ingest`"] = self.command(database, "ingest", root)
            timed["`find --first 1`"] = self.command(database, "find", "--first", 1)
        if name == "steps100":
            page = self.scratch / "report.html"
            report = self.command(database, "report", page)
            timed[f"`report`, a page of {megabytes(page.stat().st_size)}"] = report
        if name == "runs2000":
            following = "ingest", "--follow", "--until", "has_nan"
            catching_up = [self.on_new_database(database, root, *following) for _ in range(self.options.repeats)]
            timed["`ingest --follow`, catching up"] = median(catching_up)
        if name in ("runs1000", "chain"):
            timed["`diff` with a copy within tolerance"] = time_diff(root, self.scratch / "diff", self.options.repeats)
        return [
            {"workload": name, **timing(label, measurement), "TensorFlow ÷ dumpdb": ratio(reference, measurement)}
            for label, measurement in timed.items()
        ]

    def start(self) -> list[Row]:
        shutil.unpack_archive(PROJECT / "examples" / "train.tar.gz", self.scratch, filter="data")
        imports, answers = [], []
        for _ in range(3 * self.options.repeats):
            answers.append(self.on_new_database(self.database_of("start"), self.scratch / "train", "why", "--from"))
            imports.append(measure(sys.executable, "-c", "import duckdb, pyarrow"))
        sides = {'`python -c "import duckdb, pyarrow"`': median(imports), "`why --from`": median(answers)}
        return [
            {**timing(label, measurement), "÷ the import": ratio(measurement, median(imports))}
            for label, measurement in sides.items()
        ]

    def huge(self) -> list[Row]:
        root, database = self.scratch / "huge_tensor", self.database_of("huge")
        module("benchmarks.huge_tensor", "write", root, self.options.huge_megabytes)
        ingest = median([self.on_new_database(database, root, "ingest") for _ in range(self.options.repeats)])
        require(len(rows_of(dumpdb(database, "find", *JSONL))) == 1, "The NaN that ends the huge tensor was missed.")
        printed = self.command(database, "pt", "huge:0[-1, -5:]")
        read = int(module("benchmarks.huge_tensor", "slice", database).output)
        shutil.rmtree(root)
        return [timing("`ingest`", ingest), timing(f"`pt` of 5 elements, reading {megabytes(read)} in all", printed)]

    def health(self) -> list[Row]:
        root, database = self.scratch / "long_recording", self.database_of("health")
        module("benchmarks.health.long_recording", root)
        dumpdb(database, "ingest", root)
        finds, answers = [], []
        for _ in range(3 * self.options.repeats):
            finds.append(dumpdb(database, "find", "--first", 1))
            answers.append(dumpdb(database, "health", *JSONL))
        require(rows_of(answers[0])[0]["severity"] == "warning", "health missed the divergence.")
        sides = {"`find --first 1`": median(finds), "`health`": median(answers)}
        return [
            {**timing(label, measurement), "÷ `find`": ratio(measurement, median(finds))}
            for label, measurement in sides.items()
        ]

    def queries(self) -> tuple[int, list[Row]]:
        source, database = self.database_of("steps10"), self.database_of("synthetic")
        dumpdb(source, "ingest", self.root_of("steps10"))
        tensors = int(module("benchmarks.synthetic", source, database, self.options.tensors).output)
        return tensors, [
            timing("`find --first 1`", self.command(database, "find", "--first", 1)),
            timing("`find --first 1`, in process", self.call(database, "first")),
            timing("`find`", self.command(database, "find", *JSONL)),
            timing("`find`, in process", self.call(database, "find")),
            timing("`why`", self.why(database)),
            timing("`why`, in process", self.call(database, "why")),
            timing("`transitive_inputs`, in process", self.call(database, "transitive_inputs")),
            timing("an aggregate per step, in process", self.call(database, "per_step")),
        ]


def rows_of(measurement: Measurement) -> list[dict]:
    return [json.loads(line) for line in measurement.output.splitlines()]


def fingerprint(tensors) -> tuple[int, int]:
    """Returns a count and an order-free hash of rows. Keeping them would add to the peak of later processes."""
    counts = Counter(tensors)
    return counts.total(), hash(frozenset(counts.items()))


def timing(label: str, measurement: Measurement) -> Row:
    return {"command": label, "time": duration(measurement), "peak": peak(measurement)}


def parse_options() -> argparse.Namespace:
    parts = [*WORKLOADS, "start", "huge", "queries", "health", "listen", "recording", "torch", "size"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=Path("build/bench"), metavar="DIR", help="workloads; missing ones are generated")
    add("--only", nargs="+", choices=parts, metavar="NAME", help=f"some of: {', '.join(parts)}")
    add("--repeats", type=int, default=3, metavar="N", help="default: 3")
    add("--cold", action="store_true", help="evict the page cache, the whole machine's if allowed, before each side")
    add("--tensorflow-python", default=sys.executable, metavar="PATH", help="an interpreter that has TensorFlow")
    add("--torch-python", default=sys.executable, metavar="PATH", help="one that has PyTorch and Transformers")
    add("--tensorflow-repeats", type=int, metavar="N", help="default: as --repeats, or 0 with --cold")
    add("--huge-megabytes", type=int, default=1500, metavar="N", help="the size of the tensor in huge")
    add("--tensors", type=int, default=10_000_000, metavar="N", help="the size of the database in queries")
    options = parser.parse_args()
    if options.tensorflow_repeats is None:
        options.tensorflow_repeats = 0 if options.cold else options.repeats
    if min(options.repeats, options.huge_megabytes) < 1 or not 0 <= options.tensorflow_repeats <= options.repeats:
        parser.error("--repeats and --huge-megabytes start at 1, and --tensorflow-repeats goes from 0 to --repeats")
    for name in ("tensorflow_python", "torch_python"):
        if not (python := shutil.which(getattr(options, name))):
            parser.error(f"there is no interpreter {getattr(options, name)}")
        setattr(options, name, str(Path(python).absolute()))
    options.only = options.only or (list(WORKLOADS) if options.cold else parts)
    return options


def main() -> None:
    options = parse_options()
    # pip compiles what it installs, but not an editable install.
    compileall.compile_dir(Path(__file__).parent.parent / "dumpdb", quiet=1)
    print(f"Hardware: {hardware()}.")
    print(f"Medians of {options.repeats}; TensorFlow's of {options.tensorflow_repeats}. Peaks sum all processes.")
    with tempfile.TemporaryDirectory(prefix="dumpdb-bench-") as scratch:
        benchmark = Benchmark(options, Path(scratch))
        results = [benchmark.compare(workload) for name, workload in WORKLOADS.items() if name in options.only]
        state = f"cold cache, by {page_cache.eviction_method()}" if options.cold else "warm cache"
        print_table(f"From dump to bad tensors, {state}", [row for row, _ in results])
        print_table("Later commands", [row for _, later in results for row in later])
        if "start" in options.only:
            print_table("The demo's dump", benchmark.start())
        if "huge" in options.only:
            print_table(f"One tensor of {options.huge_megabytes:,} MB, {state}", benchmark.huge())
        if "queries" in options.only:
            tensors, rows = benchmark.queries()
            print_table(f"Queries on {tensors:,} tensors, warm cache", rows)
        if "health" in options.only:
            print_table(f"A recording of {STEPS:,} steps and {VARIABLES} variables", benchmark.health())
        if "listen" in options.only:
            costs = stream_cost.stream_costs(options.tensorflow_python, options.repeats)
            print_table("The time of a client's run against dumpdb listen, and against TensorFlow's server", costs)
        if "recording" in options.only:
            costs = recorder_cost.keras_costs(options.tensorflow_python, options.repeats)
            print_table("Keras: the time of a watched step over that of a plain one", costs)
        if "torch" in options.only:
            costs = recorder_cost.torch_costs(options.torch_python, options.repeats)
            print_table("PyTorch: the time of a watched step over that of a plain one", costs)
        if "size" in options.only:
            peaks = recorder_memory.host_memory(options.torch_python, options.tensorflow_python)
            print_table("A job with a fault: the peak memory of all its processes", peaks)
            print_table("On the simulated device", recorder_memory.device_costs(options.torch_python))


if __name__ == "__main__":
    main()
