"""Sets up the stages of sql/library/health/ in a runner, so that a rule with nothing to look at is never planned."""

import re
from collections.abc import Iterator, Mapping

from dumpdb.analysis.health.dump_measures import counted_units_query
from dumpdb.analysis.health.findings import COLUMNS
from dumpdb.query.stage_runner import StageRunner, Task
from dumpdb.query.stages import Stage, notes_of, stages_of
from dumpdb.store.rule_files import Family, families, observation_of, union_of
from dumpdb.store.scripts import literal

_NO_GAPS = "SELECT NULL::VARCHAR AS dump, NULL::VARCHAR AS subject, NULL::VARCHAR AS message WHERE false"
_FINDINGS = f"SELECT {', '.join(COLUMNS)} FROM health_findings"


def findings_task(runner: StageRunner, dump: str | None, thresholds: Mapping[str, float], counts_units: bool) -> Task:
    """Returns a task that gives the rows of `health`.

    `counts_units` says whether to load a dump's activations, to count their dead and saturated units.
    """
    _define_stages(runner, dump, thresholds, counts_units)
    return runner.query(_FINDINGS)


def warnings_task(runner: StageRunner, dump: str | None) -> Task:
    """Returns a task that gives the warnings of `health`, apart from those that need the values of tensors."""
    _define_stages(runner, dump, {}, counts_units=False)
    runner.define([Stage("health_gaps", _NO_GAPS, is_stored=False)])  # They are only ever notes.
    return runner.query(f"{_FINDINGS} WHERE severity = 'warning'")


def _define_stages(runner: StageRunner, dump: str | None, thresholds: Mapping[str, float], counts_units: bool) -> None:
    overrides = ", ".join(f"{literal(name)}: '{value}'" for name, value in thresholds.items())
    given = {
        "health_asked": f"FROM _health_selected_dumps({literal(dump)}::VARCHAR)",
        "health_chosen": f"FROM _health_rules_with_thresholds(MAP {{{overrides}}}::MAP(VARCHAR, DOUBLE))",
    }
    runner.define(Stage(name, query, reads_stages=False) for name, query in given.items())
    runner.define(_library_stages())
    units = counted_units_query(runner.session, dump, counts_units and runner.has_rows("dumped_steps"))
    runner.define([Stage("health_units", units, is_stored=False, reads_stages=False)])
    runner.define(_stages_over_families(runner))


def _library_stages() -> Iterator[Stage]:
    """Yields the stages of the macros that `health` is made of. A later one replaces an earlier one of its name."""
    yield from stages_of("health/measures", "_health_dumped_measures", "health_measured", ["health_asked"])
    step_tables = ["step_ops", "step_edges", "step_accesses", "step_graphs"]
    yield from stages_of("core/gradients", "_core_gradient_sources", "step_gradients", step_tables)
    yield Stage("health_counted", "FROM health_measured UNION ALL FROM health_units", is_stored=False)
    tables = ["health_asked", "health_counted", "health_chosen"]
    yield from stages_of("health/health", "_health_findings", "health_findings", tables)
    yield from map(_stage_of_family, families())


def _stage_of_family(family: Family) -> Stage:
    """Returns the stage that evaluates a family of rules. Its parameter X_table is given the stage health_X."""

    def with_stages(sql: str, quote: str) -> str:
        return re.sub(r"\b(\w+)_table\b", rf"{quote}health_\1{quote}", sql.replace("rules_table", "chosen_table"))

    condition = with_stages(notes_of(family.header).get("Empty unless", ""), quote="")
    return Stage(_stage_name(family), with_stages(f"FROM {family.evaluate}", quote="'"), condition=condition or None)


def _stages_over_families(runner: StageRunner) -> list[Stage]:
    """Returns replacements for the two stages that call every family. They leave out the families that have no rows."""
    tasks = {family: runner.stage(_stage_name(family)) for family in families()}

    def with_rows() -> list[Family]:
        return [family for family, task in tasks.items() if not task.is_empty]

    def values(chosen: list[Family]) -> str:
        return union_of({family.name: _stage_name(family) for family in chosen})

    def observed(chosen: list[Family]) -> str:
        return f"SELECT *, {observation_of(chosen)} AS observation FROM health_placed"

    return [
        Stage("health_values", values(families()), is_stored=False, build_query=lambda: values(with_rows())),
        Stage("health_observed", observed([]), is_stored=False, build_query=lambda: observed(with_rows())),
    ]


def _stage_name(family: Family) -> str:
    return f"health_rule_{family.name}"
