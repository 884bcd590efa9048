"""One CapsNet, pluggable routers, and tables that say whether routing helps."""

import lazy_loader

__version__ = "0.3.0"

# Each name in __init__.pyi is imported on first use, so that `--help` and the report never load torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
