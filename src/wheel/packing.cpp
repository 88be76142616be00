#include "wheel/packing.hpp"

#include <algorithm>
#include <string_view>

#include "base/sha256.hpp"

namespace opsmith {
namespace {

std::string stem_of(const Distribution& distribution) {
  std::string name = distribution.name;
  std::replace(name.begin(), name.end(), '-', '_');
  return name + "-" + distribution.version;
}

// URL-safe base64 with no padding. Three hexadecimal digits are two of its letters.
std::string digest_of(const std::string& content) {
  constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
  const std::string digits = sha256(content) + "00";
  std::string text;
  for (size_t at = 0; at < digits.size(); at += 3) {
    const size_t bits = std::stoul(digits.substr(at, 3), nullptr, 16);
    text += {kLetters[bits / 64], kLetters[bits % 64]};
  }
  text.pop_back();
  return text;
}

std::string csv_field(const std::string& text) {
  if (text.find_first_of(",\"") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + "\"";
}

// It does not require opsmith: whoever loads the op has that, and the op suits every later version.
std::string metadata_of(const Distribution& distribution) {
  return "Metadata-Version: 2.1\nName: " + distribution.name + "\nVersion: " + distribution.version +
         "\nSummary: " + distribution.summary + "\n";
}

}  // namespace

std::string wheel_name(const Distribution& distribution) {
  return stem_of(distribution) + "-py3-none-" + distribution.platform_tag + ".whl";
}

std::string wheel_bytes(Distribution distribution) {
  const std::string info = stem_of(distribution) + ".dist-info/";
  std::vector<Member>& members = distribution.payload;
  std::sort(members.begin(), members.end(),
            [](const Member& one, const Member& other) { return one.name < other.name; });
  for (const Member& license : distribution.licenses)
    members.push_back({info + "licenses/" + license.name, license.content});
  members.push_back({info + "METADATA", metadata_of(distribution)});
  members.push_back({info + "WHEEL", "Wheel-Version: 1.0\nGenerator: opsmith\nRoot-Is-Purelib: false\nTag: py3-none-" +
                                         distribution.platform_tag + "\n"});
  std::string record;
  for (const Member& member : members) {
    record.append(csv_field(member.name)).append(",sha256=").append(digest_of(member.content));
    record.append(",").append(std::to_string(member.content.size())).append("\n");
  }
  members.push_back({info + "RECORD", record + info + "RECORD,,\n"});
  return zip_archive(members);
}

}  // namespace opsmith
