"""`Checkup`, which runs the stages of sql/library/health/ and leaves out the rules that have nothing to look at."""

import re
from collections.abc import Iterator, Mapping

from dumpdb.analysis.health.dump_measures import counted_units_query
from dumpdb.analysis.health.findings import COLUMNS
from dumpdb.query.rows import Row
from dumpdb.query.stage_runner import StageRunner
from dumpdb.query.stages import Stage, notes_of, stages_of
from dumpdb.store import rule_files
from dumpdb.store.scripts import literal

_NO_GAPS = "SELECT NULL::VARCHAR AS dump, NULL::VARCHAR AS subject, NULL::VARCHAR AS message WHERE false"


class Checkup:
    """One question to `health`. Its rules begin to run at once, whenever the runner has nothing more urgent to do.

    A runner can hold only one checkup at a time. `counts_units` says whether to load a dump's activations to count
    their dead and saturated units.
    """

    def __init__(
        self, runner: StageRunner, dump: str | None, thresholds: Mapping[str, float], counts_units: bool
    ) -> None:
        self._runner = runner
        overrides = ", ".join(f"{literal(name)}: '{value}'" for name, value in thresholds.items())
        given = {
            "health_asked": f"FROM _health_selected_dumps({literal(dump)}::VARCHAR)",
            "health_chosen": f"FROM _health_rules_with_thresholds(MAP {{{overrides}}}::MAP(VARCHAR, DOUBLE))",
        }
        runner.define(Stage(name, query, reads_stages=False) for name, query in given.items())
        runner.define(_library_stages())

        units = counted_units_query(runner.session, dump, counts_units and runner.has_rows("dumped_steps"))
        runner.define(
            [
                Stage("health_units", units, is_stored=False, reads_stages=False),
                Stage("health_counted", "FROM health_measured UNION ALL FROM health_units", is_stored=False),
            ]
        )
        for family in rule_files.families():
            runner.start(runner.stage(_stage_name(family)))

    def findings(self) -> list[Row]:
        """Returns the rows of `health`."""
        self._runner.start(self._runner.stage("health_gaps"))
        self._apply_rules()
        return self._runner.rows(f"SELECT {', '.join(COLUMNS)} FROM health_findings")

    def warnings(self) -> list[Row]:
        """Returns those rows of `health` that are warnings."""
        self._runner.define([Stage("health_gaps", _NO_GAPS, is_stored=False)])
        if not self._apply_rules():
            return []
        rows = self._runner.rows(f"SELECT {', '.join(COLUMNS)} FROM health_findings")
        return [row for row in rows if row.severity == "warning"]

    def _apply_rules(self) -> bool:
        """Narrows the two stages that call every rule to the rules that matter. Returns whether any rule warns."""
        runner = self._runner
        valued = [family for family in rule_files.families() if runner.has_rows(_stage_name(family))]
        union = rule_files.union_of({family.name: _stage_name(family) for family in valued})
        runner.define([Stage("health_values", union, is_stored=False)])
        fired = runner.rows("SELECT DISTINCT family, is_warning FROM health_crossings")
        described = {row.family for row in fired}
        observation = rule_files.observation_of([family for family in valued if family.name in described])
        query = f"SELECT *, {observation} AS observation FROM health_placed"
        runner.define([Stage("health_observed", query, is_stored=False)])
        return any(row.is_warning for row in fired)


def _library_stages() -> Iterator[Stage]:
    """Yields the stages of the macros that `health` is made of. A later one replaces an earlier one of its name."""
    yield from stages_of("health/measures", "_health_dumped_measures", "health_measured", ["health_asked"])
    step_tables = ["step_ops", "step_edges", "step_accesses", "step_graphs"]
    yield from stages_of("core/gradients", "_core_gradient_sources", "step_gradients", step_tables)
    tables = ["health_asked", "health_counted", "health_chosen"]
    yield from stages_of("health/health", "_health_findings", "health_findings", tables)
    yield from map(_stage_of_family, rule_files.families())


def _stage_name(family: rule_files.Family) -> str:
    return f"health_rule_{family.name}"


def _stage_of_family(family: rule_files.Family) -> Stage:
    """Returns the stage that evaluates a family of rules. Its parameter X_table is given the stage health_X."""

    def with_stages(sql: str, quote: str) -> str:
        return re.sub(r"\b(\w+)_table\b", rf"{quote}health_\1{quote}", sql.replace("rules_table", "chosen_table"))

    condition = with_stages(notes_of(family.header).get("Empty unless", ""), quote="")
    return Stage(_stage_name(family), with_stages(f"FROM {family.evaluate}", quote="'"), condition=condition or None)
