// `opsmith generate` needs Python's tokenizers, so __main__.py runs it before this program starts. This lists it.
#include "cli/commands.hpp"

namespace opsmith::cli {

Subcommand generate_command() {
  return {.name = "generate",
          .synopsis = "MODEL [PROMPT] [OPTION ...]",
          .summary = "continue a prompt with a language model, or chat with it",
          .details = "It runs in Python: see python -m opsmith generate --help",
          .options = {},
          .run = [](const Arguments& /*arguments*/) -> ExitStatus {
            throw Error("generate runs in Python, which this program bypasses\n  fix: run python -m opsmith generate");
          }};
}

}  // namespace opsmith::cli
