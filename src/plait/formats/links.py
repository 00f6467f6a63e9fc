"""Which local files belong to a model, once symbolic links are followed."""

import os
from pathlib import Path


def is_beside(path: str | os.PathLike[str], model: str | os.PathLike[str]) -> bool:
    """Whether `path` leads into the folder of the file `model`.

    A model hub's cache links a model and its weights into one other folder, and that folder counts too.
    """
    target, folder = Path(os.path.realpath(path)), os.path.realpath(Path(model).absolute().parent)
    return target.is_relative_to(folder) or target.parent == Path(os.path.realpath(model)).parent
