"""The errors that normfold raises on purpose."""


class NormfoldError(Exception):
    """A problem the user can fix; the CLI prints it without a traceback."""
