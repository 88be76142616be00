#include "wheel/packing.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/files.hpp"
#include "os/process.hpp"

namespace opsmith {
namespace {

// Its arguments are the members, the wheel and RECORD's name. The first is a line of JSON, then each member's bytes.
constexpr const char* kWriteZip = R"py(
import base64, csv, hashlib, io, json, sys, zipfile
record = io.StringIO()
rows = csv.writer(record, lineterminator="\n")
with open(sys.argv[1], "rb") as members, zipfile.ZipFile(sys.argv[2], "w") as wheel:
    def add(name, content, executable=False):
        entry = zipfile.ZipInfo(name)
        entry.create_system = 3  # Unix, so that the mode counts
        entry.external_attr = (0o100755 if executable else 0o100644) << 16
        wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    for name, size, executable in json.loads(members.readline()):
        content = members.read(size)
        add(name, content, executable)
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        rows.writerow([name, "sha256=" + digest, size])
    rows.writerow([sys.argv[3], "", ""])
    add(sys.argv[3], record.getvalue())
)py";

std::string stem_of(const Distribution& distribution) {
  std::string name = distribution.name;
  std::replace(name.begin(), name.end(), '-', '_');
  return name + "-" + distribution.version;
}

// It does not require opsmith: whoever loads the op has that, and the op suits every later version.
std::string metadata_of(const Distribution& distribution) {
  return "Metadata-Version: 2.1\nName: " + distribution.name + "\nVersion: " + distribution.version +
         "\nSummary: " + distribution.summary + "\n";
}

std::string serialized(const std::vector<Member>& members) {
  nlohmann::json list = nlohmann::json::array();
  for (const Member& member : members) list.push_back({member.name, member.content.size(), member.executable});
  std::string bytes;
  try {
    bytes = list.dump() + "\n";
  } catch (const nlohmann::json::type_error&) {
    throw Error("the name of one of the op's files is not UTF-8, as a wheel needs\n  fix: rename it");
  }
  for (const Member& member : members) bytes += member.content;
  return bytes;
}

}  // namespace

std::filesystem::path write_wheel(Distribution distribution, const std::filesystem::path& python,
                                  const std::filesystem::path& folder) {
  const std::string info = stem_of(distribution) + ".dist-info/";
  std::vector<Member>& members = distribution.payload;
  std::sort(members.begin(), members.end(),
            [](const Member& one, const Member& other) { return one.name < other.name; });
  for (const Member& license : distribution.licenses)
    members.push_back({info + "licenses/" + license.name, license.content});
  members.push_back({info + "METADATA", metadata_of(distribution)});
  members.push_back({info + "WHEEL", "Wheel-Version: 1.0\nGenerator: opsmith\nRoot-Is-Purelib: false\nTag: py3-none-" +
                                         distribution.platform_tag + "\n"});

  const ScratchFolder scratch(folder);
  const std::filesystem::path packed = scratch.path() / "wheel";
  write_file(scratch.path() / "members", serialized(members));
  const Command pack = {to_utf8(python), "-I",           "-c", kWriteZip, to_utf8(scratch.path() / "members"),
                        to_utf8(packed), info + "RECORD"};
  if (const Answer answer = ask_all({pack}, std::chrono::hours(1))[0]; !answer.failure.empty()) {
    throw Error("the wheel cannot be written, since " + to_utf8(python) + " " + answer.failure + ":\n" + answer.output);
  }
  std::filesystem::path file = folder / (stem_of(distribution) + "-py3-none-" + distribution.platform_tag + ".whl");
  replace_file(file, read_file(packed));
  return file;
}

}  // namespace opsmith
