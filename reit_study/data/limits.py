"""Sizes past which a data set is refused, before its memory is taken."""

MAX_PIXELS = 64_000_000  # of one stored image; ImageNet's largest has about 61 million
MAX_IMAGES = 20_000_000  # ImageNet-21k has 14 million
MAX_CLASSES = 100_000
MAX_BYTES = 32 * 2**30  # held in memory; ImageNet at 64 px takes 15 GiB


def require_room(what: object, images: int, size_in_bytes: int = 0) -> None:
    if images > MAX_IMAGES:
        raise ValueError(f"{what} has more than the limit of {MAX_IMAGES:,} images.")
    if size_in_bytes > MAX_BYTES:
        raise ValueError(
            f"{what} would take {size_in_bytes / 2**30:,.0f} GiB of memory, and the limit is "
            f"{MAX_BYTES // 2**30}. Image files in class folders, above 64 px, are not held in it."
        )
