"""Photos as phones and cameras save them, brought to one size."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained, missing_install
from pocketfed.inputs.folders import has_suffix

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")


def read_image(path: Path, shape: tuple[int, ...]) -> Array:
    """Bytes of the given height, width and colours: upright, on white, and cropped around the centre."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError as fault:
        raise missing_install("reading images with Pillow", "images") from fault
    if not shape:
        raise PocketfedError(f"{path} is an image, but this model takes arrays of another form")
    height, width, colours = shape
    with explained(path, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        try:
            file = Image.open(path, formats=_FORMATS)
        except UnidentifiedImageError as fault:
            is_heic = has_suffix(path, ".heic", ".heif")
            reason = "HEIC cannot be read; export it as JPEG" if is_heic else "damaged, or not an image"
            raise PocketfedError(reason) from fault
        with file:
            side = 2 * max(height, width)
            file.draft(None, (side, side))  # A JPEG decodes several times faster at a fraction of its size.
            image = _opaque(ImageOps.exif_transpose(file)).convert("RGB" if colours == 3 else "L")
        return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)).reshape(shape)


def class_folder(path: Path, root: Path) -> str:
    """The name of the folder, directly inside `root`, that holds an image."""
    parts = path.relative_to(root).parts
    if len(parts) < 2:
        raise PocketfedError(f"{path} has no class: put each image in a folder named after its class")
    return parts[0]


def _opaque(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, not scale it.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
