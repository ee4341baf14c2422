"""Changes the header of a GGUF file."""

from torchwick._weights.gguf.file import GgufFile


def changed(path, keys):
    """The file as it would be read with these keys. None removes one."""
    file = GgufFile(path)
    file._values = {key: value for key, value in (file._values | keys).items() if value is not None}
    return file
