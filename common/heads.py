"""What every attention function asks of its heads and of its scale."""

from .inputs import check_float32

MAX_D = 256


def check_heads(Hq: int, Hkv: int, d: int, keys: str = "k") -> None:
    """Query heads come in whole groups, and are of a size that a rung takes. `keys` names the argument."""
    if Hq and (Hkv == 0 or Hq % Hkv):
        raise ValueError(f"q's {Hq} heads must be a multiple of the {Hkv} of {keys}")
    if not 1 <= d <= MAX_D:
        raise ValueError(f"the head size d of q must be 1 to {MAX_D}, not {d}")


def checked_scale(scale: float | None, d: int) -> float:
    return d**-0.5 if scale is None else check_float32("scale", scale)


def padded_head_size(d: int) -> int:
    """The head size D that a decode kernel is compiled for. Zeros fill the columns from d on."""
    return next(D for D in (64, 128, MAX_D) if d <= D)
