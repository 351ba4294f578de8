import io
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from reit_support.progress import Gauge


@pytest.mark.parametrize(
    ("work", "left"),
    [
        ([300], "15:00"),  # half of the first stage, and all of the second
        ([0, 300], "05:00"),  # the first stage was stored
        ([6000], "10:00"),  # the first stage is far past its estimate
    ],
)
def test_the_time_left_follows_the_pace_of_the_work(work, left, monkeypatch):
    """Two stages are each expected to take 600 passes, and a pass takes a second."""
    clock = SimpleNamespace(monotonic=lambda: seconds)
    monkeypatch.setattr("reit_support.progress.time", clock)
    seconds, bar = 0, tqdm(total=1200, file=io.StringIO())
    gauge = Gauge(bar)
    for passes in work:
        gauge.begin(600)
        for _ in range(passes):
            seconds += 1
            gauge.advance(1)
    assert f"about {left} left" in str(bar)
