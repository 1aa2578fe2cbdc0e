"""The learning rate over a run."""


def rate_factor(step: int, total: int, warmup_steps: int, decay_share: float, final_share: float) -> float:
    """A linear warm-up, a plateau, then a linear decay over the last `decay_share` of the run. Steps count from 0."""
    warm = (step + 1) / max(warmup_steps, 1)
    remaining = (total - step) / max(decay_share * total, 1)
    return min(1.0, warm, final_share + (1 - final_share) * remaining)
