"""AliasingRisk, which needs only the spec."""

from fleetprof.api.rates import nearest_safe_prime, worst_beat
from fleetprof.api.reasons import SpecReason
from fleetprof.verdict.conditions import Verdict, counted


def aliasing_risk(frequency_hz: int) -> Verdict:
    """Zero stands for a policy that takes only OffCPU."""
    if not frequency_hz:
        return _safe("OffCPU uses no timer, so none can keep step with it.")
    if (beat := worst_beat(frequency_hz)) is None:
        return _safe(f"{frequency_hz} Hz keeps out of step with common timers.")
    return Verdict(
        "True",
        SpecReason.ROUND_FREQUENCY,
        f"{frequency_hz} Hz keeps step with a {beat.timer_hz} Hz timer, and samples only "
        f"{counted(beat.points, 'point')} of its cycle, so periodic work can be overcounted or "
        "missed. The nearest prime that does not is "
        f"sampling.frequencyHz: {nearest_safe_prime(frequency_hz)}.",
    )


def _safe(message: str) -> Verdict:
    return Verdict("False", SpecReason.OUT_OF_STEP, message)
