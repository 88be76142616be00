from collections.abc import Callable
from typing import Any, NewType, final

OpCapsule = NewType("OpCapsule", object)
CheckpointCapsule = NewType("CheckpointCapsule", object)
EngineCapsule = NewType("EngineCapsule", object)
GenerationMemory = NewType("GenerationMemory", object)
Generation = NewType("Generation", object)
Submission = NewType("Submission", object)
# Gets the name of a stage of some long work, how much of it is done, and its total.
OnStage = Callable[[str, int, int], object]

VERSION: str

@final
class Handle:
    """What an op keeps between calls. It keeps the arguments of the call that made it alive."""

def open_op(name_or_folder: bytes, progress: Callable[[str], object], /) -> OpCapsule:
    """Reads the op's manifest. `progress` is called with each line about a later build."""

def folder(op: OpCapsule, /) -> str:
    """The absolute path of the folder with the op's manifest."""

def prepare(op: OpCapsule, device: str, /) -> None:
    """Loads the back end for a device, building it if need be."""

def function(op: OpCapsule, name: str, /) -> Callable[..., Any]:
    """A callable that picks its back end from the device of its arguments."""

def signature(
    op: OpCapsule, name: str, device: str, /
) -> tuple[tuple[tuple[str, str, bool, bool, bool], ...], str | None]:
    """For each parameter its name, its type and whether it is written, optional and a list; then the result's type.

    Loads the back end for the device, building it if need be.
    """

def fingerprint(objects: tuple[object, ...], /) -> int:
    """A hash of each object's type and, by identity, of a dict's or list's contents or another object's `__dict__`.

    For a plain tensor it covers the address, type, device, shape and strides.
    """

def generation_memory(allocate: Callable[[int, bool], tuple[object, int]], device: str, /) -> GenerationMemory:
    """`allocate(bytes, on_host)` returns a tensor, and its address, which is a multiple of 256."""

def start_generation(model: object, plan: object, memory: GenerationMemory, /) -> tuple[Generation, list[int]]:
    """This and the next four are the methods of src/engine/generation.hpp. The arguments are `engine_loop`'s."""

def advance_generation(generation: Generation, hidden: object, block_inputs: object, /) -> None: ...
def pick_tokens(generation: Generation, /) -> None: ...
def collect_tokens(generation: Generation, /) -> tuple[list[int], list[int], bool]:
    """Each row's token, each beam's parent, and whether all have finished."""

def stop_rows(generation: Generation, rows: list[int], /) -> bool:
    """Returns whether all have finished."""

def best_beams(generation: Generation, /) -> list[tuple[list[int], float, list[int]]]:
    """Each one's new tokens, its score, and the rows that it went through."""

def generation_pages(generation: Generation, /) -> tuple[int, list[int], list[int], list[list[int]]]:
    """The address, shape and strides of the paged cache, and each row's pages."""

def end_generation(generation: Generation, /) -> list[int]:
    """Waits for the device, frees the cache, and returns how many steps took each path."""

def families() -> str:
    """A JSON list with an object for each model family: the names and kinds of its parts."""

def gpu_capabilities() -> list[int]:
    """10 * major + minor for each GPU that NVIDIA's driver offers, if there is a driver."""

def check_sampling_params(params: object, /) -> None:
    """Raises TypeError or ValueError for the settings that the engine would refuse."""

def open_checkpoint(folder: bytes, /) -> CheckpointCapsule:
    """Checks the config and the tensors' names, types and shapes."""

def describe_checkpoint(checkpoint: CheckpointCapsule, /) -> str:
    """A JSON object: the `dtype`, whether the head `is_tied`, and an entry for each of the model's `parameters`.

    An entry has the `name` of a tensor and a `shape`; and a `dtype`, or else a `format` and the sizes of its codes.
    """

def read_floats(checkpoint: CheckpointCapsule, tensor: str, to: tuple[int, int], /) -> None:
    """`to` is the address and the size of host memory."""

def read_codes(
    checkpoint: CheckpointCapsule,
    module: str,
    codes: tuple[int, int],
    scales: tuple[int, int],
    input_order: tuple[int, int],
    /,
) -> None:
    """Repacks a module's matrix into the op's layout, in such memory."""

def release_free_memory() -> None:
    """Gives the heap's free pages back to the system."""

def open_engine(
    folder: bytes,
    device: str,
    options: object,
    on_build: Callable[[str], object],
    on_stage: OnStage,
    /,
) -> EngineCapsule:
    """Loads a model, without the GIL."""

def quantize_checkpoint(file: bytes, loading: tuple[bytes, str, object, Callable[[str], object], OnStage], /) -> str:
    """Loads a model, by the arguments of `open_engine`, and writes it as `write_quantized` does."""

def write_samples(
    model: object,
    frequencies: list[float] | None,
    amplitude: float,
    max_length: int,
    bos_token: int | None,
    allocate: Callable[[int, bool], tuple[object, int]],
    on_stage: OnStage,
    /,
) -> list[list[int]]:
    """Lets a `LanguageModel` write the token ids that it is calibrated on, without the GIL."""

def write_quantized(
    dtype: object,
    tensors: tuple[tuple[object, ...], ...],
    matrices: tuple[tuple[object, ...], ...],
    plain_modules: list[str],
    file: bytes,
    on_stage: OnStage,
    /,
) -> str:
    """Writes a safetensors file for compressed-tensors, and returns its quantization_config as JSON.

    The tuples have the fields of src/engine/compressed_tensors.hpp. A reader returns a contiguous tensor on the CPU.
    """

def describe_engine(engine: EngineCapsule, /) -> dict[str, Any]:
    """The model's width, vocabulary, max_length and dtype."""

def engine_stats(engine: EngineCapsule, /) -> dict[str, Any]: ...
def submit_requests(engine: EngineCapsule, requests: tuple[tuple[list[int] | bytes, object], ...], /) -> Submission:
    """Adds all or none. Each is token ids or float32 embeddings, and its settings. They end when the result does."""

def next_outputs(
    submission: Submission, /
) -> list[tuple[int, int, int, str | None, tuple[tuple[int, float, int], ...] | None, int]]:
    """Runs or awaits at most one step, without the GIL, and raises if one of these requests has failed.

    An output is the prompt's index, the sample's, a token, the finish reason, the logprobs (token, value and rank;
    the pick first), and how many of the prompt's tokens were in the cache.
    """

def abort_sample(submission: Submission, prompt: int, sample: int, /) -> None: ...
def abort_submission(submission: Submission, /) -> None: ...
