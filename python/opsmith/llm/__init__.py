"""Text generation on the C++ engine, with vLLM's offline API and no torch."""

from opsmith.llm.llm import LLM
from opsmith.llm.outputs import CompletionOutput, Logprob, RequestOutput
from opsmith.llm.sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams"]
