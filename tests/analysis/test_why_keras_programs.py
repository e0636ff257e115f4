"""`why` on Keras programs: those of corpus/programs/verdicts, whose faulty lines are marked there."""

from functools import cache
from pathlib import Path

import pytest

from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::dumpdb.DumpdbWarning")

PROGRAMS = Path(__file__).parents[1] / "corpus" / "programs" / "verdicts"
# For each failing program: kind, step, a part of the cause and a part of the cure.
FAILING = {
    "after_validation": ("op", 5, "Sqrt of a negative input", "under the root"),
    "applied_eagerly": ("op", 1, "The gradient of Sqrt at 0", "under the root"),
    "asserts_finite": ("op", 2, "Log of a negative input", "from_logits"),
    "blank_image_map": ("op", 5, "RealDiv", "epsilon"),
    "breaks_in_numpy": ("op", None, "Log of a negative input", "epsilon"),
    "breaks_on_bad_gradient": ("op", 2, "The gradient of Sqrt at 0", "under the root"),
    "breaks_on_nan": ("op", 2, "Log of a negative input", "epsilon"),
    "eager_check_numerics": ("op", None, "Log of a negative input", "epsilon"),
    "every_step_skipped": ("op", 38, "The gradient of Sqrt at 0", "under the root"),
    "focal_pow": ("op", 6, "The gradient of Pow at 0", "epsilon to the base"),
    "fp16_mask": ("op", 0, "Mul of 0 by the +Inf", "fits float16"),
    "gradient_masked_whole": ("op", 2, "The gradient of Sqrt at 0", "under the root"),
    "infinite_penalty": ("op", 1, "A constant that is infinite", None),
    "logged_loss": ("op", 1, "Log of a negative input", "epsilon"),
    "loss_per_example": ("op", 1, "Log of an input that holds 0", "epsilon"),
    "most_steps_skipped": ("op", 15, "The gradient of Sqrt at 0", "under the root"),
    "nan_argument": ("input", 2, "prices was fed in already bad", "drop the bad values"),
    "nan_feature": ("input", 4, "was fed in already bad", "drop the bad values"),
    "numpy_sees_the_gradient": ("op", 2, "The gradient of Sqrt at 0", "under the root"),
    "one_large_batch": ("op", 6, "Square overflows float32", None),
    "rate_jumps": ("divergence", 8, "diverged from step 5 on: the weights of layer head", "learning rate"),
    "recurrent_input": ("input", 1, "was fed in already bad", "drop the bad values"),
    "second_replica": ("op", 4, "The gradient of Sqrt at 0", "under the root"),
    "session_validation": ("op", 2, "Sqrt of a negative input", "under the root"),
    "sgd_diverge": ("divergence", 7, "diverged from step 0 on: the weights of layer dense", "scale the inputs"),
    "siamese_sqrt": ("op", 4, "The gradient of Sqrt at 0", "under the root"),
    "stops_on_a_flag": ("op", 2, "The gradient of Sqrt at 0", "under the root"),
    "through_numpy": ("op", 2, "Log of a negative input", "epsilon"),
}
# For each healthy program: a part of the reason why its bad tensors are set aside.
HEALTHY = {
    "ok_action_mask": "only infinities",
    "ok_best_so_far": "only infinities",
    "ok_cleaned_by_a_function": "masked or dropped",
    "ok_last_step_skipped": "update was skipped",
    "ok_masked_inference": "only infinities",
    "ok_running_bounds": "only infinities",
}


@pytest.fixture(scope="module")
def why():
    db = support.ingest(sorted((support.unpacked("verdicts") / "dumps").iterdir()))
    return cache(lambda name: db.why(dump=name))


def test_every_program_is_asked_about():
    assert {path.stem for path in PROGRAMS.glob("*.py")} == {*FAILING, *HEALTHY}


@pytest.mark.sampled
@pytest.mark.parametrize("name", FAILING)
def test_the_verdict(why, name):
    kind, step, cause, cure = FAILING[name]
    verdict = why(name)[0]
    assert (verdict.kind, verdict.step) == (kind, step)
    assert cause in verdict.cause
    assert cure in verdict.cure if cure else verdict.cure is None
    lines = (PROGRAMS / f"{name}.py").read_text().splitlines()
    marked = [number for number, line in enumerate(lines, 1) if "# FAULT" in line]
    if marked and kind == "op":
        assert [verdict.source_line] == marked


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_passes_and_says_what_was_set_aside(why, name):
    found = why(name)
    assert found.passes_check and found.set_aside
    assert [HEALTHY[name] in reason for reason in found.reasons] == [True]


@pytest.mark.parametrize("name", ["siamese_sqrt", "second_replica", "blank_image_map"])
def test_no_false_origin_follows_the_true_one(why, name):
    assert len(why(name)) == 1
    assert why(name)[0].caveat is None


@pytest.mark.parametrize(
    ("name", "link"),
    [
        ("focal_pow", "eager/gradient_tape/MatMul_1 to eager/Sub_15"),  # From a gradient to an eager optimizer.
        ("nan_feature", "eager/OptionalGetValue to functional/concatenate/concat"),  # From a batch to a function.
    ],
)
def test_an_inferred_link_is_named_in_the_caveat(why, name, link):
    assert len(why(name)) == 1
    assert (
        why(name)[0].caveat == f"The dump does not record the link from {link}: dumpdb inferred it, so it may be wrong."
    )


@pytest.mark.parametrize("name", ["breaks_on_bad_gradient", "breaks_on_nan", "stops_on_a_flag"])
def test_a_guard_is_the_harm(why, name):
    assert why(name)[0].harm_kind == "guard"


def test_the_headline_reports_a_stall(why):
    found = why("every_step_skipped")
    assert found.headline.startswith("Training has stalled: 38 updates were skipped from step 0 on.")
    assert (found[0].harm_kind, found[0].layer, found[0].phase, found.set_aside) == ("stall", "length", "backward", 0)


def test_validation_is_no_step(why):
    assert (why("after_validation")[0].step, why("after_validation")[0].run) == (5, 6)


def test_an_input_has_its_name(why):
    assert why("nan_argument")[0].input_name == "prices"


def test_one_large_batch_is_named(why):
    assert "jumped at step 5" in why("one_large_batch")[0].caveat


def test_the_command_gives_the_line_and_the_cure(cli):
    cli("ingest", support.unpacked("verdicts") / "dumps" / "siamese_sqrt")
    result = cli("why", "--check")
    assert result.exit_code == 1
    assert "siamese_sqrt.py:" in result.stdout and "ops.sqrt(squared)" in result.stdout and "epsilon" in result.stdout
