"""What a context switch is charged, against what the switching threads themselves lose."""

import pytest

from benchmarks.switches import TOLERANCE, filtered_switch
from tests.support import not_emulated

pytestmark = pytest.mark.bpf


@not_emulated.TICK_COST
def test_a_switch_of_a_bystander_is_charged_what_it_costs():
    cost = filtered_switch(turns=25)
    assert cost.charged_ns == pytest.approx(cost.felt_ns, rel=TOLERANCE)
