"""The loops of speech packages that opsmith replaces, a file for each package."""

from torch import nn

from opsmith.inference.patching.override import has_own_method
from opsmith.inference.speech.chatterbox import GuidedInference, TurboInference
from opsmith.inference.speech.indextts import IndexGenerate
from opsmith.inference.speech.qwen_tts import TalkerGenerate
from opsmith.inference.speech.xtts import XttsGenerate


def replace_loop(module: nn.Module) -> None:
    """Does nothing unless `module` has one of those loops."""
    for loop in (GuidedInference, IndexGenerate, TalkerGenerate, TurboInference, XttsGenerate):
        if loop.suits(module) and not has_own_method(module, loop.method):
            loop.on(module)
