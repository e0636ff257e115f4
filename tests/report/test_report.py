"""The report, in a browser, mostly on the dumps of TensorFlow's debuggers."""

import os
import shutil
import tarfile
from functools import cache

import duckdb
import pytest

import dumpdb
from dumpdb.query.rows import rows_of
from dumpdb.report import page_tables
from dumpdb.report.harm_path import path_sections
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::dumpdb.DumpdbWarning")
MARKUP = """</script><img src=x onerror="document.title='ran'">$x^{$&amp;<!--{{7*7}}"""


@pytest.fixture(scope="module")
def train_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    with tarfile.open(support.PROJECT / "examples" / "train.tar.gz") as packed:
        packed.extractall(directory, filter="data")
    support.ingest(directory / "train", database=directory / "dump.duckdb")
    return directory / "dump.duckdb"


@pytest.fixture(scope="module")
def train(train_file, tmp_path_factory):
    """Opens a copy of the example's database, after SQL statements that add what no small dump has."""

    @cache
    def changed(*statements):
        copy = shutil.copy(train_file, tmp_path_factory.mktemp("changed") / "changed.duckdb")
        with duckdb.connect(copy) as connection:
            connection.execute("SET VARIABLE markup = ?", [MARKUP])
            for statement in statements:
                connection.execute(statement)
        return dumpdb.open(copy)

    return changed


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_verdict_comes_first_and_the_path_leads_to_the_harm(report_on, train):
    db = train()
    page, explanation = report_on(db), db.why()
    first = page.locator("section").first
    assert "model/log (Log), in run 3" in first.locator("h1").inner_text()
    assert first.inner_text().count(explanation[0].cause) == 1
    assert texts(page, "#path .origin code") == ["model/log"]
    assert texts(page, "#path .last code") == [explanation.path[-1].node_name]
    assert texts(page, "#plots h3")[:2] == ["Loss", "Gradient norm by layer"]


def test_heat_map_turns_red_in_the_run_of_the_first_nan(report_on, train):
    cells = report_on(train()).locator(".heat .origin td").all()
    assert ["nan" in cell.get_attribute("class") for cell in cells[:4]] == [False, False, False, True]


def test_search_narrows_the_table(report_on, train):
    page = report_on(train())
    assert texts(page, "#tensors .origin .name") == ["model/log:0"]
    page.click("#next")
    assert page.inner_text("#matches") == "21 to 40 of 85"
    page.fill("#search", "MODEL/log:0 run:3")
    assert texts(page, "#tensors .name") == ["model/log:0"]
    assert texts(page, "#tensors .tag") == ["1 NaN"]
    page.fill("#search", "model/log:0 run:2")
    page.check("#only-bad")
    assert page.inner_text("#matches") == "No match"


def test_markup_in_a_name_stays_text(report_on, train):
    named = [(table, "node_name") for table in ("stored_layouts", "stored_nodes", "_core_node_contexts", "watches")]
    renames = [
        f"UPDATE {table} SET {column} = getvariable('markup') || {column} WHERE {column} LIKE 'model%'"
        for table, column in [*named, ("edges", "src_node"), ("edges", "dst_node"), ("_core_node_contexts", "layer")]
    ]
    problem = "INSERT INTO stored_problems SELECT 'train', NULL, NULL, false, m, 'note', 'stray_file', m FROM "
    page = report_on(train(*renames, problem + "(SELECT getvariable('markup') AS m)"))
    page.fill("#search", "</script>")
    for part in ("#verdict", "#path", "#plots", "#heat", "#tensors", "#problems"):
        assert MARKUP in page.inner_text(part), part
    assert page.locator("img").count() == 0
    assert page.title() == "train · dumpdb report"


def test_healthy_dump(report_on, dumps, tmp_path):
    page = report_on(support.ingest(dumps / "simple_matmul", database=tmp_path / "dump.duckdb"))
    assert page.get_attribute("#verdict", "class") == "healthy"
    assert page.locator("#path, .heat .nan, .heat .inf, .heat .unknown").count() == 0


def test_unknown_statistics_look_neither_healthy_nor_zero(report_on, train):
    statistics = "has_inf_or_nan nan_count pos_inf_count neg_inf_count zero_count min max mean std l2_norm"
    page = report_on(train(f"UPDATE stored_tensors SET {', '.join(f'{name} = NULL' for name in statistics.split())}"))
    assert page.get_attribute("#verdict", "class") == "unsure"
    assert page.locator(".heat td.unknown").count() == page.locator(".heat td:not(.absent)").count() > 0
    assert texts(page, "#tensors tbody tr:first-child td")[-4:] == ["?"] * 4
    assert texts(page, "#tensors tbody tr:first-child td")[1] == "unknown"


def test_dump_without_tensors_is_not_healthy(report_on, train):
    page = report_on(train("DELETE FROM stored_tensors", "UPDATE stored_runs SET tensor_count = 0"))
    assert page.get_attribute("#verdict", "class") == "unsure"


@pytest.mark.slow
def test_extreme_magnitudes_are_plotted(report_on, train):
    page = report_on(train("UPDATE stored_tensors SET min = -1.7e308, max = 1.7e308, mean = 1.7e308 WHERE run_id > 1"))
    assert "1e240" in texts(page, "#plots svg text")


def test_one_run(report_on, train):
    page = report_on(train(), run=1)
    assert set(texts(page, "#tensors td:nth-child(4)")) == {"1"}


@pytest.mark.slow
def test_a_large_dump_is_cut_and_says_so(report_on, train):
    """Adds 300 healthy steps of 450 scopes with long names, and 150 problems."""
    db = train(
        """INSERT INTO stored_runs SELECT r.* REPLACE (1000 + i AS run_id, (SELECT count(*) FROM runs) + i AS run)
           FROM stored_runs r, range(300) t(i) WHERE run = 0""",
        """INSERT INTO stored_layouts SELECT l.* REPLACE (i AS layout_id, i || repeat('<', 300) || '/x' AS node_name)
           FROM (FROM stored_layouts LIMIT 1) l, range(450) t(i)""",
        """INSERT INTO stored_series SELECT s.* REPLACE (1000 + i AS series_id, i AS layout_id)
           FROM (FROM stored_series LIMIT 1) s, range(450) t(i)""",
        """INSERT INTO stored_tensors SELECT t.* REPLACE (1000 + i AS run_id, 1000 + j AS series_id)
           FROM (FROM stored_tensors WHERE NOT has_inf_or_nan LIMIT 1) t, range(300) a(i), range(450) b(j)""",
        "INSERT INTO _core_run_steps SELECT run_id, run, NULL, NULL, NULL FROM stored_runs WHERE run_id >= 1000",
        "INSERT INTO stored_problems SELECT 'train', NULL, NULL, false, range, 'note', 'stray', '' FROM range(150)",
    )
    page = report_on(db)
    assert "Each column holds 12 steps" in page.inner_text("#heat")
    assert page.locator(".heat .origin").count() == 1
    for part in ("#heat", "#tensors", "#problems"):
        assert "left out" in page.inner_text(f"{part} .left-out"), part
    assert page.locator("#problems tbody tr").count() == page_tables.MOST_PROBLEMS
    page.fill("#search", "model/log:0 run:3")
    assert texts(page, "#tensors .name") == ["model/log:0"]
    page.fill("#search", "run:280")
    assert page.inner_text("#matches") == "The tensors of run 280 are not on this page"


@pytest.fixture(scope="module")
def keras_dump():
    return support.ingest(support.unpacked("verdicts") / "dumps" / "siamese_sqrt")


def example(name, directory):
    with tarfile.open(support.PROJECT / "examples" / f"{name}.tar.gz") as packed:
        packed.extractall(directory, filter="data")
    return support.ingest(directory / name)


def test_rows_are_layers_and_columns_are_steps(report_on, keras_dump):
    page, layers = report_on(keras_dump), ["sequential/dense", "sequential/dense_1", "lambda", "dense_2"]
    assert texts(page, "[data-band=forward] a")[:4] == layers == texts(page, "[data-band=backward] a")[:0:-1]
    assert page.locator(".heat .origin td").count() == 8 and "8 steps" in page.inner_text("header")
    assert "lambda went bad first, in the backward pass, at step 4" in page.inner_text("#first-bad")
    assert texts(page, "[data-band=forward] a")[-1] == "(loss)"
    assert "no magnitudes" in page.inner_text("#plots") and "FULL_TENSOR" in page.inner_text("#plots")
    assert texts(page, ".source th") == [str(line) for line in range(11, 20)]
    assert "# FAULT" in page.inner_text(".source .fault")


def test_a_layer_or_a_cell_lists_exactly_its_tensors(report_on, keras_dump):
    page = report_on(keras_dump)
    counting = "SELECT layer, phase, count(*), count(*) FILTER (step = 4) FROM data JOIN runs USING (dump, run)"
    for layer, phase, whole, in_step in support.rows(keras_dump, f"{counting} WHERE layer <> '' GROUP BY ALL"):
        row = page.locator(f"[data-band={phase}]", has=page.get_by_text(layer, exact=True))
        for target, count in ((row.locator("a"), whole), (row.locator("td").nth(4), in_step)):
            target.click()
            assert page.inner_text("#matches").endswith(f" of {count}")
            assert f"{count} tensors" in page.inner_text("#chosen")
            assert set(texts(page, "#tensors td:nth-child(5)")) == {layer}
    page.go_back()
    assert page.inner_text("#matches").endswith(f" of {whole}")


def test_the_table_sorts_and_keeps_its_filter_and_the_focus(report_on, train):
    page = report_on(train())
    for _ in range(2):
        page.get_by_role("button", name="Max").click()
    greatest = [float(text) for text in texts(page, "#tensors td:nth-child(11)")]
    assert greatest == sorted(greatest, reverse=True) and greatest[0] > greatest[-1]
    page.focus("#next")
    for _ in range(6):
        page.keyboard.press("Enter")
    assert (page.inner_text("#matches"), page.evaluate("document.activeElement.id")) == ("81 to 85 of 85", "next")
    page.fill("#search", "nan")
    page.reload()
    assert (page.input_value("#search"), page.inner_text("#matches")) == ("nan", "1 to 20 of 20")


def test_a_search_for_nan_goes_by_values_and_not_by_names(report_on, keras_dump):
    page = report_on(keras_dump)
    page.fill("#search", "NaN step:0")
    assert page.inner_text("#matches") == "No match"
    page.fill("#search", "div_no_nan step:0")
    assert texts(page, "#tensors .name")


def test_the_keyboard_reaches_a_cell(report_on, keras_dump):
    page = report_on(keras_dump)
    page.focus(".heat td[tabindex]")
    for key in ("ArrowLeft", "Enter"):
        page.keyboard.press(key)
    assert "lambda, backward, step 3: " in page.inner_text("#chosen")


def test_a_page_on_a_later_run_names_one_harm(report_on, keras_dump):
    page = report_on(keras_dump, run=6)
    assert f"{page.inner_text('#path .last code')} spoils a variable in step 4" in page.inner_text("#verdict")


def test_a_recording_with_no_harm_shows_its_plots_and_its_warnings(report_on, tmp_path):
    page = report_on(example("rising_rate", tmp_path))
    assert page.get_attribute("#verdict", "class") == "unwell"
    assert texts(page, "#plots h3")[:3] == ["Loss", "Gradient norm by layer", "Update norm by layer"]
    assert "Step 103, large_update" in page.inner_text("#health")
    assert texts(page, "[data-band=backward] a") == ["head", "second", "first"]


def test_a_healthy_page_says_what_was_set_aside(report_on):
    page = report_on(support.ingest(support.unpacked("verdicts") / "dumps" / "ok_action_mask"))
    assert page.get_attribute("#verdict", "class") == "healthy"
    assert "as a mask does" in page.inner_text("#verdict .aside")
    assert page.locator(".heat .nan, .heat .inf").count() == 0 < page.locator(".heat .masked").count()


def test_on_a_phone_the_failure_and_each_state_are_in_view(report_on, keras_dump):
    db = support.ingest(support.unpacked("health") / "diverges_transformer_sgd")
    page = report_on(db)
    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    box = page.locator("[data-line] td:last-child").first.bounding_box()
    assert 0 < box["x"] < 390 and page.evaluate("document.documentElement.scrollWidth") == 390
    page = report_on(keras_dump)
    state = page.locator("#tensors .tag").first.bounding_box()
    assert state["x"] + state["width"] < 380 and page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_long_path_is_folded_except_where_the_bad_value_changes():
    holds = ["+Inf"] * 150 + ["NaN"] * 150
    path = rows_of(("run", "node_name", "holds"), [(0, f"n{index}", kind) for index, kind in enumerate(holds)])
    folds = [(len(section.tensors), section.is_folded) for section in path_sections(path, "n150")]
    assert folds == [(2, False), (148, True), (1, False), (147, True), (2, False)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cause"), [("dump.duckdb", "ends in .html"), ("no/a.html", "cannot be written")])
def test_unusable_file_name(cli, train_file, name, cause):
    result = cli("report", name, "--db", train_file)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert os.listdir() == []
