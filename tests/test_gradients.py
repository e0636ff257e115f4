import numpy as np
import pytest

from tests.support import ingest, rows


@pytest.mark.parametrize("release", ["1.0.1", "1.15.5", "2.22.0"])
def test_the_gradient_is_the_one_that_moved_the_variable(corpus, release):
    db = ingest(corpus / "dumps" / release / "wrapper_train")
    assert rows(db, "SELECT variable, optimizer_op, list(run ORDER BY run) FROM gradients GROUP BY ALL") == [
        ("model/w", "ApplyGradientDescent", [0, 1, 2, 3, 4])
    ]
    before, after = (db.get_tensors("model/w/read", run=run)[0] for run in (0, 1))
    np.testing.assert_allclose(before - 0.1 * db.gradients("model/w")[0].get_tensor(), after, rtol=1e-6)


def test_a_watched_gradients_marker_is_no_gradient(dumps):
    assert rows(ingest(dumps / "gradients_identify"), "FROM gradients") == []
