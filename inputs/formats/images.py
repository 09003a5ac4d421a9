"""The images format: photos as phones and cameras save them, in a folder for each class."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError, explained, missing_install
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.arrays import load_files
from pocketfed.inputs.formats.base import Format, Source, UnlabelledBlock, require_rows, shaped
from pocketfed.inputs.formats.labels import class_names
from pocketfed.inputs.parsing.categories import category_code, exact_position, has_lookalikes, positions
from pocketfed.inputs.parsing.files import Omissions, has_suffix
from pocketfed.runtime.augmentation import centre_crops
from pocketfed.runtime.pixels import are_pixels
from pocketfed.runtime.schema import Schema

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_IMAGE_SIZE = 64
# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
_HEIC_SUFFIXES = (".heic", ".heif")  # Pillow cannot open these, but they must be refused, not passed over.
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")


class ImagesFormat(Format):
    suffixes = _SUFFIXES + _HEIC_SUFFIXES
    expected = "an .npz file, or a folder of images for each class"
    settings = ("image_size", "classes")
    keeps_copies_together = True

    def load(self, files: Sequence[Path], root: Path, data: DataSettings, task: Task | None) -> Source:
        roots = [root / class_folder(file, root) if data.per_client else root for file in files]
        found = list(map(class_folder, files, roots))
        # Folders A and a are two classes if they lie side by side, and one if two people each made one.
        siblings = collections.defaultdict(set)
        for parent, name in zip(roots, found, strict=True):
            siblings[parent].add(name)
        exact = any(map(has_lookalikes, (*siblings.values(), data.classes)))
        names = class_names(list(dict.fromkeys(found)), data, exact=exact)
        side = data.image_size or DEFAULT_IMAGE_SIZE
        schema = Schema(kind="images", label_names=names, exact_labels=exact, image_shape=(side, side, 3))
        return load_files(self, schema, dict(zip(files, roots, strict=True)), root)

    def read(self, file: Path, root: Path, schema: Schema, omissions: Omissions | None) -> Iterator[Examples]:
        name = class_folder(file, root)
        label = positions(np.array([category_code(name)]), schema.label_names)
        if schema.exact_labels:
            label[0] = exact_position(name, schema.label_names)
        if label[0] < 0:
            raise PocketfedError(f"{root / name} is not among the classes {list(schema.label_names)!r:.200}")
        yield Examples(read_image(file, schema.image_shape)[np.newaxis], label)

    def read_unlabelled(self, file: Path, schema: Schema) -> Iterator[UnlabelledBlock]:
        yield UnlabelledBlock(file, [0], read_image(file, schema.image_shape)[np.newaxis])

    def features(self, x: Array, schema: Schema) -> Array:
        if schema.crop is None:
            return _scaled_pixels(x)
        return centre_crops(uncropped_images(x, schema), schema.crop)

    def suggest(self, data: DataSettings, source: Source) -> DataSettings:
        if {"train", "test"} <= {name.lower() for name in source.schema.label_names}:
            path = Path(data.path or "")
            raise PocketfedError(f"{path} has train and test folders: give them as --data and --test-data")
        return dataclasses.replace(data, image_size=DEFAULT_IMAGE_SIZE)


def read_image(path: Path, shape: tuple[int, ...]) -> Array:
    """Reads an image as bytes of `shape`: upright, on white, and cropped around the centre."""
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
            is_heic = has_suffix(path, *_HEIC_SUFFIXES)
            reason = "HEIC cannot be read; export it as JPEG" if is_heic else "damaged, or not an image"
            raise PocketfedError(reason) from fault
        with file:
            side = 2 * max(height, width)
            file.draft(None, (side, side))  # A JPEG decodes several times faster at a fraction of its size.
            image = _opaque(ImageOps.exif_transpose(file)).convert("RGB" if colours == 3 else "L")
        return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)).reshape(shape)


def class_folder(path: Path, root: Path) -> str:
    """Returns the name of the folder, directly inside `root`, that holds an image."""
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


def are_photos(x: Array, schema: Schema) -> bool:
    """Whether `x` holds colour images, as bytes, that the model takes whole."""
    return (
        schema.kind == "images" and schema.image_shape[2:] == (3,) and schema.crop is None and are_pixels(x)
    )


def uncropped_images(x: Array, schema: Schema) -> Array:
    x = shaped(x, schema.image_shape, "x")
    return x if x.dtype == np.uint8 else np.rint(_scaled_pixels(x) * 255).astype(np.uint8)


def _scaled_pixels(x: Array) -> Array:
    """Whole numbers run to 255; floats must already run to 1."""
    if x.dtype.kind not in "iu":
        require_rows((x >= 0) & (x <= 1), x, "x", "between 0 and 1 (or store pixels as uint8)")
        return x
    if x.dtype != np.uint8:
        require_rows((x >= 0) & (x <= 255), x, "x", "between 0 and 255")
    scaled: Array = np.divide(x, 255, dtype=np.float32)
    return scaled
