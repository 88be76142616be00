// Streams a model's greedy continuation of some token ids, with no Python. docs/cpp.md says how to build this.
#include <iostream>
#include <opsmith/engine.hpp>

namespace host = opsmith::host;

int main(int count, char** words) try {
  if (count < 3) throw std::invalid_argument("usage: generate MODEL_FOLDER TOKEN_ID ...");
  host::Tokens prompt;
  for (int index = 2; index < count; ++index) prompt.push_back(std::stoi(words[index]));

  const host::Engine engine(words[1]);
  host::SamplingParams params;
  params.temperature = 0;
  params.max_tokens = 8;
  engine.stream(prompt, params, [](const host::Output& output) { std::cout << output.token << ' ' << std::flush; });
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
