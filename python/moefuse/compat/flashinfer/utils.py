"""Row orders, and questions about a GPU."""

import torch

from moefuse.compat._checks import ranked
from moefuse.compat.flashinfer._layouts import source_rows

__all__ = [
    "device_support_pdl",
    "get_compute_capability",
    "get_shuffle_matrix_a_row_indices",
    "get_shuffle_matrix_sf_a_row_indices",
    "is_sm90a_supported",
    "is_sm100a_supported",
]


def get_shuffle_matrix_a_row_indices(
    input_tensor: torch.Tensor, epilogue_tile_m: int
) -> torch.Tensor:
    """The source of each row of `shuffle_matrix_a`, on the CPU."""
    rows = len(ranked("input_tensor", input_tensor, "rows", "columns"))
    return source_rows(rows, epilogue_tile_m, False, torch.device("cpu"))


def get_shuffle_matrix_sf_a_row_indices(
    input_tensor: torch.Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> torch.Tensor:
    """Scales take the rows of their weights, whatever their group."""
    return get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)


def get_compute_capability(device: torch.device | str | int) -> tuple[int, int]:
    """Such as (9, 0)."""
    if torch.device(device).type != "cuda":
        raise ValueError(f"device is {device}; only a cuda device has a compute capability")
    return torch.cuda.get_device_capability(device)


def _generation(device: torch.device | str | int) -> int:
    return get_compute_capability(device)[0] if torch.device(device).type == "cuda" else 0


def device_support_pdl(device: torch.device | str | int) -> bool:
    return _generation(device) >= 9


def is_sm90a_supported(device: torch.device | str | int) -> bool:
    return _generation(device) == 9


def is_sm100a_supported(device: torch.device | str | int) -> bool:
    return _generation(device) == 10
