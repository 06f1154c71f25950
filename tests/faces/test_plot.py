import io
import sys

import jax
import numpy as np
import pandas
import pytest
from matplotlib.figure import Figure
from scipy.special import expit

import jrbm
from tests import oracle
from tests.joint import Truth
from tests.oracle import M, assert_close


@pytest.fixture
def ax():
    return Figure().subplots()


def tick_labels(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


def test_softplus(ax):
    assert jrbm.plot.softplus(ax=ax) is ax
    x, slope = ax.lines[-1].get_data()
    assert_close(slope, expit(x))


def test_each_image_of_a_grid_is_one_filter_or_state(ax):
    params = oracle.random_model(6, 5)
    assert jrbm.plot.filters(params, (2, 3), ax=ax) is ax
    assert_close(ax.images[0].get_array()[2:4, 3:6], params.weights[:, 4].reshape(2, 3))
    jrbm.plot.samples(np.eye(4, dtype=bool), columns=4, ax=ax)
    assert_close(ax.images[1].get_array()[:, 2:4], [[0, 1], [0, 0]])


@pytest.mark.parametrize("shape", [None, (2, 2), (6,), (-2, -3)])
def test_an_image_shape_that_does_not_fit(shape):
    with pytest.raises(ValueError, match=r"6 units.*shape=\(2, 3\)"):
        jrbm.plot.samples(np.ones(6), shape)


def test_distribution(ax):
    bars = jrbm.plot.distribution(M, ax=ax).patches
    assert_close([bar.get_height() for bar in bars], np.exp(oracle.M_LOG_P))
    with pytest.raises(ValueError, match="too many"):
        jrbm.plot.distribution(oracle.random_model(30, 2))


def test_history(ax):
    result = jrbm.fit(jax.random.key(0), M, np.eye(2), num_steps=250, method="exact")
    assert_close(
        jrbm.plot.history(result, ax=ax).lines[0].get_ydata(), result.history.log_likelihood
    )
    with pytest.raises(ValueError, match="gradient_norm"):
        jrbm.plot.history(result.history, figure="loss")


def test_estimate(ax):
    forward = np.linspace(3, 4, 50)
    reverse = np.linspace(3, 5, 10)
    result = jrbm.Estimate(3.5, 0.1, True, 45, 3.6, 0, 2, forward, reverse)
    assert "(reliable)" in jrbm.plot.estimate(result, ax=ax).get_title()
    assert_close(sum(bar.get_height() for bar in ax.patches), 2)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        jrbm.plot.softplus()


def test_a_logo_stacks_favoured_letters_above_the_line(ax):
    params = jrbm.RBM([[0, 5], [0, 2], [0, 2]], [0, 0, 0], [0, 0], jrbm.Categorical(1, 3))
    jrbm.plot.filters(params, units=[1], alphabet="AC$", ax=ax)
    spans = [path.get_extents().intervaly for path in ax.collections[0].get_paths()]
    assert_close(np.array(spans) / 0.47, [[-0.5, 0], [-1, -0.5], [0, 1]], atol=1e-3)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["1"]
    with pytest.raises(ValueError, match="one for each of 3"):
        jrbm.plot.filters(params, alphabet="AC", ax=ax)


def test_weights_that_are_no_image_make_a_heat_map(ax):
    params = Truth(["g", 3, "b"], 2).params
    assert_close(jrbm.plot.filters(params, ax=ax).images[0].get_array(), params.weights.T)
    assert_close(ax.get_xticks(), [0, 2, 4])


def test_the_distribution_of_categories(ax):
    truth = Truth([3, "b"], 2)
    heights = [bar.get_height() for bar in jrbm.plot.distribution(truth.params, ax=ax).patches]
    assert_close(heights, np.exp(truth.log_p(truth.all_rows())))


def test_gutters_unknown_cells_and_weak_weights_differ(ax):
    image = jrbm.plot.filters(oracle.random_model(4, 3), ax=ax).images[0]
    assert image.get_array().shape == (4, 4)
    assert image.colorbar is not None
    colours = [image.to_rgba(0.0), image.get_cmap().get_bad(), ax.collections[-1].get_color()[0]]
    assert all(np.abs(np.subtract(colours[i], colours[i - 1])).max() > 0.3 for i in range(3))


def test_a_schema_labels_the_heat_map(ax):
    schema = jrbm.Schema.infer(pandas.DataFrame({"price": [1.5, 4.0], "band": ["$_$", "low"]}))
    jrbm.plot.filters(jrbm.init(jax.random.key(0), schema.layer, 2), schema=schema, ax=ax)
    assert tick_labels(ax) == ["price", "band: $_$", "band: low"]
    ax.figure.savefig(io.BytesIO())  # As mathematics, that label would raise.


def test_histories_overlay_with_their_validation(ax):
    options = {"num_steps": 250, "method": "exact", "validation": np.eye(2)}
    runs = {n: jrbm.fit(jax.random.key(i), M, np.eye(2), **options) for i, n in enumerate("ab")}
    lines = jrbm.plot.history(runs, ax=ax).lines
    assert [x.get_label() for x in lines] == ["a", "a, validation", "b", "b, validation"]
    assert_close(lines[3].get_ydata(), runs["b"].history.validation)
    assert lines[0].get_color() == lines[1].get_color() != lines[2].get_color()


def test_an_estimated_validation_has_its_band_and_its_doubts(ax):
    steps = np.arange(100, 700, 100)
    history = jrbm.History(
        steps,
        log_pseudolikelihood=-np.ones(6),
        gradient_norm=np.ones(6),
        validation=np.array([-9.0, -5, -6]),
        validation_steps=steps[1::2],
        validation_stderr=np.array([0.5, 0.25, 0.1]),
        validation_reliable=np.array([True, False, True]),
        validation_metric="estimated_log_likelihood",
    )
    curve, crosses = jrbm.plot.history(history, ax=ax).lines
    assert curve.get_xydata().tolist() == [[200, -9], [400, -5], [600, -6]]
    assert crosses.get_xydata().tolist() == [[400, -5]]
    (band,) = ax.collections
    corners = band.get_paths()[0].vertices
    assert set(corners[corners[:, 0] == 200, 1]) == {-10, -8}
    assert ax.get_ylabel() == "held-out estimated log likelihood"


def model_of_words():
    """Without its schema, this model would be drawn as logos."""
    frame = pandas.DataFrame({"tree": ["ash", "elm", "oak"], "band": ["$_$", "low", "top"]})
    schema = jrbm.Schema.infer(frame)
    return oracle.random_model(6, 2).replace(visible=schema.layer, schema=schema)


def test_the_heat_map_is_labelled_by_the_models_own_schema(ax):
    jrbm.plot.filters(model_of_words(), ax=ax)
    assert tick_labels(ax)[2:4] == ["tree: oak", "band: $_$"]


def test_an_alphabet_gives_logos_despite_the_models_schema(ax):
    jrbm.plot.filters(model_of_words(), alphabet="ABC", ax=ax)
    assert not ax.images
    assert "tallest stack" in ax.get_xlabel()


def test_the_distribution_is_labelled_by_the_models_own_schema(ax):
    jrbm.plot.distribution(model_of_words(), ax=ax)
    assert tick_labels(ax)[2:4] == ["ash, top", "elm, $_$"]
    assert ax.get_xlabel() == "tree, band"
    assert_close(sum(bar.get_height() for bar in ax.patches), 1)
    ax.figure.savefig(io.BytesIO())


def test_a_value_that_a_column_often_has_exactly_gets_its_own_tick(ax):
    rain = np.maximum(np.random.default_rng(0).normal(size=200), 0)
    schema = jrbm.Schema.infer(pandas.DataFrame({"rain": rain}), support=True)
    jrbm.plot.filters(oracle.M.replace(visible=schema.layer, schema=schema), ax=ax)
    assert tick_labels(ax) == ["rain: = 0", "rain"]


def test_weights_outside_the_connections_are_left_out():
    sparse = M.replace(connections=np.eye(2, dtype=bool))
    masked = M.replace(weights=M.weights * np.eye(2))
    left, right = Figure().subplots(1, 2)
    assert_close(jrbm.plot.filters(sparse, ax=left).images[0].get_array(), masked.weights.T)
    heights = [bar.get_height() for bar in jrbm.plot.distribution(sparse, ax=right).patches]
    assert_close(heights, np.exp(oracle.log_p(masked)))
