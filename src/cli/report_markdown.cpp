#include "cli/mask.hpp"
#include "cli/report.hpp"

namespace opsmith::cli {
namespace {

using Json = nlohmann::ordered_json;

// Variables aside, only text with a path holds the user's name. Masking "ubuntu" elsewhere would change the facts.
void mask_values(Json& value, const User& user) {
  if (value.is_structured()) {
    for (Json& part : value) mask_values(part, user);
  } else if (value.is_string() && value.get_ref<std::string&>().find_first_of("/\\") != std::string::npos) {
    value = masked(value.get<std::string>(), user);
  }
}

std::string fenced(const std::string& language, const std::string& text) {
  std::string fence = "```";
  while (text.find(fence) != std::string::npos) fence += '`';
  return fence + language + "\n" + text + "\n" + fence;
}

}  // namespace

std::string report_as_markdown(const Report& report) {
  const User user = current_user();
  Json facts = report_as_json(report);
  for (Json& setting : facts["machine"]["variables"]) setting = masked(setting.get<std::string>(), user);
  mask_values(facts, user);
  return "### opsmith report\n\n" + fenced("text", masked(report_as_text(report), user)) +
         "\n\n<details><summary>The facts, for <code>opsmith report --facts</code></summary>\n\n" +
         fenced("json", facts.dump(-1, ' ', true, Json::error_handler_t::replace)) + "\n\n</details>";
}

}  // namespace opsmith::cli
