"""Models as the users of their frameworks write them. None imports this library.

Each module has the `BATCH` and the `DTYPE` that it trains with, `setup(key, batch)`, which gives
the parameters and all other inputs, and `loss(parameters, inputs)`, which gives the loss and any
new state.
"""

import importlib
import pkgutil

MODELS = {
    module.name.replace("_", "-"): importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
}
