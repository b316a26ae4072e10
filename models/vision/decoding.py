"""From a data URL to pixels. Pillow is an optional extra, so import this only for a row that has an image."""

import base64
import io
import warnings

from PIL import Image, ImageOps

MAX_PIXELS = 64_000_000
# Pillow knows many more, and hands some of them to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def decode_image(url: str) -> Image.Image:
    """Upright, in RGB, and with white behind anything transparent. Raises ValueError, which says what is wrong."""
    too_large = ValueError(f"is over the limit of {MAX_PIXELS:,} pixels. Scale it down")
    try:
        with warnings.catch_warnings(action="ignore"):  # of its size, and of damaged metadata
            image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=FORMATS)
            if image.width * image.height <= MAX_PIXELS:
                return _in_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has its own errors
        raise ValueError(f"is damaged ({str(error)[:100]})") from None
    raise too_large


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255, and so turn nearly all of it white
        image = image.convert("I").point(lambda value: value / 257)
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
