"""Introduces the stand-in to the libraries that look for DeepSpeed only once, as they are imported."""

import importlib
import sys
from typing import Any

from opsmith.deepspeed import standin


def tell_pkg_resources(pkg_resources: Any) -> None:
    """`get_distribution("deepspeed")` reads `by_key`. `WorkingSet.add` would also put it in lists of packages."""
    if hasattr(pkg_resources, "working_set") and standin.is_in_use():
        distribution = pkg_resources.Distribution(project_name="deepspeed", version=standin.VERSION)
        pkg_resources.working_set.by_key["deepspeed"] = distribution


def finish_their_imports() -> None:
    """For an `enable()` that follows the import of accelerate or transformers.

    They left out their DeepSpeed classes then, but ask again later and expect them: importing `Trainer` would fail.
    """
    if not standin.is_in_use():
        return
    if "accelerate.utils" in sys.modules:
        source = importlib.import_module("accelerate.utils.deepspeed")
        defined = {
            name: value for name, value in vars(source).items() if getattr(value, "__module__", "") == source.__name__
        }
        for module in filter(None, map(sys.modules.get, ("accelerate.utils", "accelerate.accelerator"))):
            vars(module).update(defined | vars(module))
    # Some versions take the class that `unwrap_model` looks for at the top of this module.
    if unwrapping := sys.modules.get("accelerate.utils.other"):
        vars(unwrapping).setdefault("DeepSpeedEngine", standin.ENGINE["DeepSpeedEngine"])
    # Its configuration classes took `object` for their base.
    if integration := sys.modules.get("transformers.integrations.deepspeed"):
        importlib.reload(integration)
