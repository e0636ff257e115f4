"""The report on recordings agrees with their verdicts. The programs are in tests/corpus/programs/recordings/."""

import re
from functools import cache

import duckdb
import pytest

import dumpdb
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::dumpdb.DumpdbWarning")
PHONE = {"width": 390, "height": 800}


@cache
def recording(*names):
    return support.ingest([support.unpacked("recordings") / name for name in names])


def changed(name, directory, statements):
    """Opens a database of a recording after running SQL statements on it."""
    support.ingest(support.unpacked("recordings") / name, database=directory / "changed.duckdb").close()
    with duckdb.connect(directory / "changed.duckdb") as connection:
        connection.execute(statements)
    return dumpdb.open(directory / "changed.duckdb")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def facts(page):
    """Returns the verdict's list of facts as a dict."""
    return dict(zip(texts(page, "#verdict dt"), page.locator("#verdict dd").all_inner_texts(), strict=True))


def heat_row(page, band, name):
    return page.locator(f"[data-band={band}]", has=page.get_by_text(name, exact=True))


def cell_styles(page, band, name):
    return heat_row(page, band, name).locator("td").evaluate_all("cells => cells.map(cell => cell.className)")


def plot(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True))


@pytest.mark.slow
def test_for_a_divergence_the_heat_map_marks_the_layer_of_the_verdict(report_on):
    db = recording("keras_divergence")
    page, verdict = report_on(db), db.why()[0]
    assert (verdict.kind, verdict.layer) == ("divergence", "dense") and "dense" not in verdict.node_name
    assert texts(page, ".heat .origin a") == ["dense"]
    assert "Training diverged in dense" in page.inner_text("#first-bad")
    assert "(outside layers)" not in page.inner_text("#first-bad")
    assert "first" in cell_styles(page, "forward", "(outside layers)")[verdict.step]


@pytest.mark.slow
def test_a_warning_begins_with_the_numbers_of_its_own_step(report_on):
    db = recording("keras_divergence")
    (warning,) = [row for row in db.health().warnings if row.rule.endswith("divergence")]
    quoted, step = re.search(r" to (\S+) at step (\d+)\.", warning.message).groups()
    (loss,) = [row.value for row in db.trend("loss") if row.step == warning.step]
    assert int(step) == warning.step and float(quoted.replace(",", "")) == pytest.approx(loss, rel=0.01)
    assert f"to {quoted} at step {step}." in report_on(db).inner_text("#health")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keras_divergence", "attention_mask"])
def test_the_loss_is_called_the_loss(report_on, name):
    page = report_on(recording(name))
    assert facts(page)["Harm"].startswith("The loss") and "the loss" in page.inner_text("#path .last")
    heat_row(page, "forward", "(loss)").locator("a").click()
    assert set(texts(page, "#tensors small")) == {"loss"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keras_divergence", "attention_mask"])
def test_a_search_finds_the_variable_of_the_verdict(report_on, name):
    db = recording(name)
    page, variable = report_on(db), db.why()[0].variable
    page.click("#verdict a.search")
    assert page.input_value("#search") == variable
    page.fill("#search", f"{variable} of")
    assert {f"value of {variable}", f"gradient of {variable}"} <= set(texts(page, "#tensors small"))


def test_the_path_counts_the_infinities_of_an_input(report_on):
    db = recording("attention_mask")
    query = "SELECT neg_inf_count FROM data WHERE node_name = 'attention/baddbmm' ORDER BY run DESC LIMIT 1"
    ((count,),) = support.rows(db, query)
    assert re.search(rf"\d to \S+, and {count} -Inf", report_on(db).inner_text("#path .inputs"))


@pytest.mark.slow
def test_the_step_before_the_failure_looks_healthy(report_on):
    page = report_on(recording("attention_mask"))
    assert page.locator("[data-line] td:nth-of-type(40):is(.nan, .inf)").count() == 0
    assert "masked" in cell_styles(page, "forward", "attention")[39]
    for band, name in [("forward", "attention"), ("backward", "attention"), ("update", "(update)")]:
        styles = cell_styles(page, band, name)
        assert styles[39].split()[0] == styles[28] and "nan" in styles[40]
        titles = heat_row(page, band, name).locator("td[title]").evaluate_all("cells => cells.map(cell => cell.title)")
        assert len({re.search(r"[a-z ]+ up to", title)[0] for title in titles if "up to" in title}) == 1
    page.fill("#search", "step:39")
    page.check("#only-bad")
    assert page.inner_text("#matches") == "No match"


@pytest.mark.slow
def test_a_finite_mask_is_no_magnitude(report_on, tmp_path):
    masking = """
        UPDATE stored_tensors SET min = -1e9, mean = -1e9 * neg_inf_count / element_count,
            std = 1e9 * sqrt(neg_inf_count * (element_count - neg_inf_count)) / element_count,
            max = coalesce(max, -1e9), has_inf_or_nan = false, neg_inf_count = 0
        WHERE neg_inf_count > 0;
        DELETE FROM stored_gauges WHERE measure = 'output_max';
        UPDATE stored_tensors SET min = -1e9 WHERE series_id IN (
            SELECT series_id FROM stored_series JOIN stored_layouts USING (layout_id) WHERE node_name = 'add'
        );
    """
    page = report_on(changed("attention_mask", tmp_path, masking))
    assert cell_styles(page, "forward", "attention")[39] == "size1"
    assert cell_styles(page, "forward", "(outside layers)")[39] == "size5"  # A real outlier.


@pytest.mark.slow
def test_every_red_cell_lists_tensors(report_on):
    page = report_on(recording("attention_mask"))
    row = heat_row(page, "backward", "attention.out_proj")
    row.locator("a").click()
    assert "gradient of attention.out_proj.weight" in texts(page, "#tensors small")
    assert "tensors of its variables" in page.inner_text("#chosen")
    listed = page.locator(".heat td.nan").evaluate_all(
        "cells => cells.map(cell => (cell.click(), document.querySelectorAll('#tensors tbody .tag.nan').length))"
    )
    assert len(listed) > 20 and all(listed)
    row.locator("td").last.click()
    assert "The nearest tensors are those of step 40." in page.inner_text("#chosen")


def test_choosing_a_layer_shows_its_origin_and_takes_the_focus_along(report_on):
    page = report_on(recording("attention_mask"))
    page.focus(".heat .origin a")
    page.keyboard.press("Enter")
    assert texts(page, "#tensors .origin .name") == ["attention/_softmax:0"]
    assert page.evaluate("document.activeElement.id") == "chosen"
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.matches('.heat .origin a')")


@pytest.mark.slow
def test_plots_reach_the_failing_step_and_mark_what_is_not_finite(report_on):
    page = report_on(recording("attention_mask"))
    loss_marks = plot(page, "Loss").locator(".not-finite use")
    assert loss_marks.count() == 4
    failing_x = loss_marks.first.get_attribute("x")
    outputs = plot(page, "Greatest output by layer")
    assert outputs.locator(".not-finite use").get_attribute("x") == failing_x
    assert outputs.locator(f'use[x="{failing_x}"][style*="--line"]').count() == 2


@pytest.mark.slow
def test_a_failed_training_is_headed_so_and_counts_in_steps(report_on):
    page = report_on(recording("attention_mask"))
    assert page.inner_text("#outcome") == "Training failed"
    page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    text = page.inner_text("body")
    assert "problem" not in text.lower() and "in step 39 on" in text
    assert re.findall(r"\b[Rr]uns?\b", text) == []


@pytest.mark.slow
def test_every_incident_is_listed_with_its_own_cause(report_on):
    db = recording("several_incidents")
    page = report_on(db)
    assert texts(page, "#incidents .tag") == ["skipped", "skipped", "spoiled"]
    for incident in (0, 1):
        found = db.why(incident=incident)[0]
        assert found.source_text in page.locator("#incidents li").nth(incident).inner_text()
    assert page.locator(".heat td.incident").count() == 3
    assert "input x came in bad" in page.inner_text("#first-bad")
    page.locator("#incidents a.search").first.click()
    assert texts(page, "#tensors .origin .name") == ["log:0"]


@pytest.mark.slow
def test_more_incidents_than_the_terminal_lists(report_on, tmp_path):
    copying = """
        INSERT INTO stored_incidents SELECT i.* REPLACE (100 + range AS number, range AS step, NULL AS ops_file)
        FROM stored_incidents i, range(30) WHERE number = 0;
        UPDATE stored_incidents SET ops_file = NULL WHERE variable IS NULL
    """
    assert report_on(changed("several_incidents", tmp_path, copying)).locator("#incidents li").count() == 33


def test_on_a_phone_the_faulty_line_is_whole_and_the_names_stay(report_on):
    page = report_on(recording("attention_mask"))
    page.set_viewport_size(PHONE)
    line = page.locator(".source .fault td").first
    box = line.bounding_box()
    assert box["x"] + box["width"] < PHONE["width"] and line.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    name = page.locator("#tensors .name").first
    before = name.bounding_box()["x"]
    assert page.locator("#tensors .scrolls").evaluate("table => (table.scrollLeft = 400, table.scrollLeft)") > 200
    assert name.bounding_box()["x"] == before
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_and_its_plots_follow_the_colour_scheme(report_on, scheme):
    page = report_on(recording("attention_mask"))
    page.emulate_media(color_scheme=scheme)

    def brightness(selector, name):
        colour = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{name}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    paper = brightness("#plots", "backgroundColor")
    assert (paper < 60) == (scheme == "dark")
    inks = [("h1", "color"), ("#search", "color"), ("svg text", "fill"), ("svg path[style*='--line']", "stroke")]
    assert all(abs(brightness(*ink) - paper) > 100 for ink in inks)
    assert not re.search("#[0-9a-f]{6}", page.inner_html("#plots"))


@pytest.mark.slow
def test_a_resumed_job_is_one_history_in_global_steps(report_on):
    db = recording("resumed_job", "resumed_job-2")
    page = report_on(db, dump="resumed_job-2")
    assert facts(page)["Evidence"] == db.why(dump="resumed_job-2")[0].evidence.replace("`", "")
    assert facts(page)["Global step"] == "90" and "95 steps" in page.inner_text("header")
    assert "from step 0 (dump 'resumed_job') and from step 60" in page.inner_text(".attempts")
    styles = cell_styles(page, "forward", "(loss)")
    assert [step for step, style in enumerate(styles) if "size" in style] == list(range(90))
    assert "at step 90" in page.inner_text("#first-bad") and "step 90" in page.inner_text("#path .origin")
    assert set(texts(page, "#tensors td:nth-child(3)")) == {"90"}

    later = dict(support.rows(db, "SELECT global_step, value FROM vitals WHERE measure = 'loss' ORDER BY dump"))
    assert [(row.step, row.value) for row in db.trend(dump="resumed_job-2")][:90] == sorted(later.items())[:90]


@pytest.mark.slow
def test_an_error_in_a_library_shows_both_lines_and_the_refused_input(report_on):
    db = recording("library_error")
    page, verdict = report_on(db), db.why()[0]
    assert verdict.kind == "error" and verdict.source_text in facts(page)["Source"]
    assert f"modeling_bert.py:{verdict.library_line}" in facts(page)["In the library"]
    assert verdict.library_text in facts(page)["In the library"]
    assert "0 to 57" in page.inner_text("#path .inputs") and "raised the error" in page.inner_text("#first-bad")
    assert texts(page, ".heat .origin a") == [verdict.layer] and page.locator(".heat .origin td.first").count() == 1
    assert "tokens:0" in texts(page, "#tensors .origin .name") and facts(page)["Sample"] == "2 of the batch"
    assert page.locator(".heat td:is(.size4, .size5)").count() == 0  # Its mask is the least finite float.


@pytest.mark.slow
def test_a_bad_state_names_its_variable_and_its_public_function(report_on):
    db = recording("bad_state")
    page = report_on(db)
    assert db.why()[0].kind == "state"
    assert (facts(page)["Variable"], facts(page)["Function"]) == ("2.bias", "load_state_dict")
    assert "2.bias was bad before it was used" in page.inner_text("#first-bad")
    assert "from its first step on" in page.inner_text("#health")


def test_the_dataset_index_is_shown_and_the_texts_and_ids_of_the_batch_are_not(report_on, written):
    db = recording("several_incidents")
    assert facts(report_on(db))["Dataset index"] == "37"
    ((fields,),) = support.rows(db, "SELECT fields::VARCHAR FROM samples WHERE dataset_index = 37")
    html = written(db).read_text(encoding="utf-8")
    for private in ("confidential note 37", "patient-37", "7770037"):
        assert private in fields and private in db.why().verdict_text
    assert re.findall(r"confidential note \d|patient-\d|\b7770\d{3}\b", html) == []


@pytest.mark.slow
def test_a_page_of_100_000_steps_and_500_layers(report_on, tmp_path):
    """The ops of a real failure are moved to the end of synthetic vitals, whose loss has one spike."""
    synthetic = """
        DELETE FROM stored_vitals;
        DELETE FROM stored_gauges;
        UPDATE _core_run_steps SET step = step + 99956;
        UPDATE stored_runs SET told_step = told_step + 99956;
        UPDATE stored_incidents SET step = step + 99956;
        INSERT INTO stored_gauges SELECT part_id, 0, 0, 1, 'loss', 'loss', NULL, NULL FROM stored_parts;
        INSERT INTO stored_gauges
        SELECT part_id, 0, 0, 2 + i, 'block' || i // 3 || '.weight',
            ['norm', 'gradient_norm', 'update_norm'][1 + i % 3], 'block' || i // 3, NULL
        FROM stored_parts, range(1500) t(i);
        INSERT INTO stored_vitals BY NAME
        SELECT part_id, 0 AS sheet_id, step, step AS timestamp,
            [CASE WHEN step >= 99996 THEN 'nan' WHEN step = 51234 THEN 777 ELSE 1 + 100 / (100 + step) END::FLOAT]
                || norms AS readings
        FROM range(100000) t(step), stored_parts,
            (SELECT list([10, 1 + i / 500, 0.01][1 + i % 3]::FLOAT ORDER BY i) AS norms FROM range(1500) t(i));
    """
    page = report_on(changed("attention_mask", tmp_path, synthetic))
    assert "100,000 steps" in page.inner_text("header") and "Step 51234, loss_spike" in page.inner_text("#health")
    assert "at step 99996" in page.inner_text("#first-bad") and "left out" in page.inner_text("#heat .left-out")
    assert heat_row(page, "forward", "(loss)").locator("td[title$='loss up to 777']").count() == 1
    assert plot(page, "Loss around step 99996").locator(".not-finite use").count() == 4
    assert page.locator(".heat td").count() <= 12_000
    page.click(".heat td.first")
    assert texts(page, "#tensors .origin .name") == ["attention/_softmax:0"]
