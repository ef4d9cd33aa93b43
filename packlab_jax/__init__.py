"""Metropolis Monte Carlo of hard spheres, disks and rods in JAX.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that the pure JAX
layer never imports the libraries for units, tables or the command line.
"""

import lazy_loader

from packlab_jax.released_names import install_released_modules

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

install_released_modules()
