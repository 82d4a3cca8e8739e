"""Choosing a vote from recorded answers, and comparing batches. Neither calls a model."""

import lazy_loader

# The public names are listed in `__init__.pyi`. NumPy is imported only once one of them is used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
