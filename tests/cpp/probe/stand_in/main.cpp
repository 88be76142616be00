// Copied under the name of a Windows tool, it answers as the file <name>.says beside it tells it to. A line there is
// "ARGUMENT|TEXT", printed if the argument was given or is empty, or "exit|STATUS". Under the name cmd.exe it runs the
// little of a batch file that the tests use, for systems that have no cmd.
#include <algorithm>
#include <iostream>

#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/fields.hpp"
#include "os/library.hpp"

namespace opsmith {
namespace {

using Words = std::vector<std::string>;
using Variables = std::map<std::string, std::string>;

Variables::const_iterator find(const Variables& variables, const std::string& name) {
  const auto same = [](unsigned char one, unsigned char other) { return std::tolower(one) == std::tolower(other); };
  return std::find_if(variables.begin(), variables.end(),
                      [&](const auto& variable) { return std::ranges::equal(variable.first, name, same); });
}

// `parameters` are such as "%1", which have no closing sign.
std::string expanded(std::string_view text, const Variables& variables, const Variables& parameters = {}) {
  std::string result;
  while (!text.empty()) {
    const auto parameter =
        std::ranges::find_if(parameters, [&](const auto& one) { return text.starts_with(one.first); });
    const size_t end = text[0] == '%' ? text.find('%', 1) : std::string::npos;
    if (parameter != parameters.end()) {
      result += parameter->second;
      text.remove_prefix(parameter->first.size());
    } else if (end != std::string::npos) {
      const auto variable = find(variables, std::string(text.substr(1, end - 1)));
      if (variable != variables.end()) result += variable->second;
      text.remove_prefix(end + 1);
    } else {
      result += text[0];
      text.remove_prefix(1);
    }
  }
  return result;
}

// Cuts at the separators that are outside quotes.
Words cut(const std::string& line, std::string_view separators) {
  Words pieces(1);
  bool quoted = false;
  for (const char letter : line) {
    quoted = quoted != (letter == '"');
    if (quoted || separators.find(letter) == std::string::npos) {
      pieces.back() += letter;
    } else {
      pieces.emplace_back();
    }
  }
  std::erase(pieces, "");
  return pieces;
}

class Cmd {
 public:
  explicit Cmd(bool prints_utf16) : prints_utf16_(prints_utf16) {}

  void run(const std::string& line, const Variables& parameters) {
    for (const std::string& command : cut(expanded(line, variables_, parameters), "&")) {
      const Words words = cut(command, " =");
      if (words[0] == "echo") {
        print(command.substr(command.find("echo ") + 5));
      } else if (words == Words{"set"}) {
        for (const auto& [name, value] : variables_) print(name + "=" + value);
      } else if (words[0] == "set") {
        assign(split(words[1], "\"")[0]);
      } else if (words[0] != "@echo") {
        call(words);
      }
    }
  }

 private:
  void print(const std::string& line) const {
    const std::u16string wide = path_from_utf8(line + "\r\n").u16string();
    std::cout << (prints_utf16_ ? std::string(reinterpret_cast<const char*>(wide.data()), 2 * wide.size())
                                : line + "\r\n");
  }

  void assign(const std::string& assignment) {
    const std::string name = assignment.substr(0, assignment.find('='));
    const auto known = find(variables_, name);
    variables_[known == variables_.end() ? name : known->first] = assignment.substr(name.size() + 1);
  }

  void call(const Words& words) {
    const std::filesystem::path script = path_from_utf8(split(words[0], "\"")[0]);
    Variables parameters = {{"%~dp0", to_utf8(script.parent_path() / "")}};
    for (size_t at = 1; at < words.size(); ++at) parameters["%" + std::to_string(at)] = words[at];
    for (const std::string& line : split(read_if_there(script), "\r\n")) run(line, parameters);
  }

  bool prints_utf16_;
  Variables variables_ = variables_starting_with("");
};

int answer(const Words& arguments) {
  const auto has = [&](const std::string& word) { return std::ranges::count(arguments, word) > 0; };
  if (own_binary().filename() == "cmd.exe") {
    Cmd(has("/u")).run(join({std::ranges::find(arguments, "/c") + 1, arguments.end()}, " "), {});
    return 0;
  }
  for (const std::string& line : split(read_if_there(own_binary() += ".says"), "\n")) {
    const std::string argument = line.substr(0, line.find('|'));
    const std::string text = line.substr(argument.size() + 1);
    if (argument == "exit") return std::stoi(text);
    if (argument.empty() || has(argument)) std::cout << expanded(text, variables_starting_with("")) << '\n';
  }
  return 0;
}

}  // namespace
}  // namespace opsmith

int main(int count, char** arguments) try {
  return opsmith::answer({arguments + 1, arguments + count});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
