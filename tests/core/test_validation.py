import pytest

from reit_core.training.settings import TrainSettings
from reit_core.training.validation import training_warnings


@pytest.mark.parametrize(
    ("clean", "robust", "word"),
    [([0.5, 0.5, 0.5], [0.5, 0.5, 0.5], "chance"), ([0.9, 0.9, 0.9], [0.5, 0.75, 0.25], "overfit")],
)
def test_a_warning_needs_enough_validation_images(clean, robust, word):
    history = [{"clean": c, "robust": r} for c, r in zip(clean, robust, strict=True)]
    (warning,) = training_warnings(history, 2, TrainSettings(), images=200)
    assert word in warning
    assert not training_warnings(history, 2, TrainSettings(), images=8)
