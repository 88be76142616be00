// These commands need Python's tokenizers, so __main__.py runs them before this program starts. This lists them.
#include "cli/commands.hpp"

namespace opsmith::cli {
namespace {

[[noreturn]] void refuse_outside_python(const std::string& name) {
  throw Error(name + " runs in Python, which this program bypasses\n  fix: run python -m opsmith " + name);
}

}  // namespace

Subcommand generate_command() {
  return {.name = "generate",
          .synopsis = "MODEL [PROMPT] [OPTION ...]",
          .summary = "continue a prompt with a language model, or chat with it",
          .details = "It runs in Python: see python -m opsmith generate --help",
          .options = {},
          .run = [](const Arguments& /*arguments*/) -> ExitStatus { refuse_outside_python("generate"); }};
}

Subcommand quantize_command() {
  return {.name = "quantize",
          .synopsis = "MODEL --weights FORMAT --out DIR [OPTION ...]",
          .summary = "save a language model with 4-bit or 8-bit weights",
          .details = "It runs in Python: see python -m opsmith quantize --help",
          .options = {},
          .run = [](const Arguments& /*arguments*/) -> ExitStatus { refuse_outside_python("quantize"); }};
}

}  // namespace opsmith::cli
