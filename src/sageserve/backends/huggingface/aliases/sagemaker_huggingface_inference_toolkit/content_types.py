"""Media types, under the names that AWS's Hugging Face toolkit gives them."""

ANY = "*/*"
OCTET_STREAM = "application/octet-stream"
NPY = "application/x-npy"
JSON, CSV = UTF8_TYPES = ["application/json", "text/csv"]
JPEG, PNG, TIFF, BMP, GIF, WEBP, X_IMAGE = VISION_TYPES = [
    f"image/{name}" for name in ("jpeg", "png", "tiff", "bmp", "gif", "webp", "x-image")
]
FLAC, MP3, WAV, OGG, X_AUDIO = AUDIO_TYPES = [
    f"audio/{name}" for name in ("x-flac", "mpeg", "wave", "ogg", "x-audio")
]
