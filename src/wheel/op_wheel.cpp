#include "wheel/op_wheel.hpp"

#include <algorithm>
#include <cctype>

#include "base/sha256.hpp"
#include "base/text.hpp"
#include "check/script.hpp"
#include "os/files.hpp"
#include "resolve/deepspeed_names.hpp"
#include "resolve/target.hpp"
#include "resolve/toolchain.hpp"
#include "wheel/op_binaries.hpp"
#include "wheel/op_sources.hpp"
#include "wheel/packing.hpp"
#include "wheel/platform_tag.hpp"

namespace opsmith {
namespace {

using check::kScriptName;

void refuse_what_cannot_work(const Folders& folders, const Manifest& op, const OpWheelRequest& request) {
  const std::vector<std::string> bundled = bundled_ops(folders);
  const std::string meant = own_op_name(op.name);
  const std::string file = to_utf8(op.folder / kManifestName);
  if (std::find(bundled.begin(), bundled.end(), meant) != bundled.end()) {
    throw Error("opsmith.load(\"" + op.name + "\") means the bundled op " + meant +
                ", so it would never find this wheel" + "\n  fix: give the op another \"name\" in " + file);
  }
  if (request.cpu_only && !op.backends.contains(Backend::kCpu)) {
    throw Error(op.name + " has no cpu back end in " + file + "\n  fix: leave out --cpu");
  }
  if (!request.architectures.empty() && !op.backends.contains(Backend::kCuda)) {
    throw Error(op.name + " has no cuda back end in " + file + "\n  fix: leave out --arch");
  }
  if (is_foreign(request.platform) && (!request.architectures.empty() || !op.backends.contains(Backend::kCpu))) {
    throw Error("a CUDA back end is built on its own kind of machine\n  fix: make the wheel on " +
                name_of(request.platform) + ", which needs no GPU");
  }
}

// The prefix keeps it from replacing a package that happens to share the op's name.
std::string distribution_of(std::string op) {
  for (char& letter : op) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return join(split("opsmith_op_" + op, "_"), "-");
}

// pip passes over a wheel whose version it has already, so an op with none gets one that changes when it does.
std::string version_from(const std::vector<Member>& members) {
  constexpr size_t kDigits = 8;
  std::string digests;
  for (const Member& member : members) digests.append(member.name).append(sha256(member.content));
  return "0+h" + sha256(digests).substr(0, kDigits);
}

// The check comes even if the sources do not.
std::vector<Member> source_members(const Manifest& op, std::vector<Member> files) {
  const std::filesystem::path script = op.folder / kScriptName;
  const auto is_script = [](const Member& file) { return file.name == kScriptName; };
  if (is_file(script) && std::none_of(files.begin(), files.end(), is_script))
    files.push_back({kScriptName, read_file(script)});
  for (Member& file : files) file.name.insert(0, std::string(kInstalledSource) + "/");
  return files;
}

OpBinaries binaries_of(const Folders& folders, const Manifest& op, Backend backend, const OpWheelRequest& request,
                       const Observer& observer) try {
  return build_binaries(folders, op,
                        {.backend = backend, .architectures = request.architectures, .platform = request.platform},
                        observer);
} catch (const NoToolchain& error) {
  if (backend == Backend::kCpu || !op.backends.contains(Backend::kCpu)) throw;
  throw Error(std::string(error.what()) + "\n  or use --cpu, for a wheel with the CPU's library alone");
}

}  // namespace

OpWheel make_op_wheel(const Folders& folders, const Manifest& op, const OpWheelRequest& request,
                      const Observer& observer) {
  refuse_what_cannot_work(folders, op, request);
  const std::vector<Member> sources = request.with_sources ? op_sources(folders, op, observer) : std::vector<Member>();
  make_folders(request.out);

  InstalledOp record{op.name, op.version, name_of(request.platform)};
  std::vector<Member> members = source_members(op, sources);
  int glibc_minor = 0;
  bool has_outside_needs = false;
  for (const auto& [backend, recipe] : op.backends) {
    if (backend == Backend::kCuda && (request.cpu_only || is_foreign(request.platform))) {
      if (!request.cpu_only)
        observer.tell("note: the wheel gets no CUDA library, which is built on " + record.platform + " itself");
      if (!sources.empty()) record.backends[backend].min_capability = recipe.min_capability;
      continue;
    }
    OpBinaries binaries = binaries_of(folders, op, backend, request, observer);
    glibc_minor = std::max(glibc_minor, binaries.glibc_minor);
    has_outside_needs = has_outside_needs || !binaries.record.needs.empty();
    record.backends[backend] = binaries.record;
    for (Member& file : binaries.files) members.push_back(std::move(file));
  }
  for (const Member& source : sources) {
    const std::filesystem::path file = op.folder / path_from_utf8(source.name);
    if (is_file(file) && read_file(file) != source.content) {
      throw Error(to_utf8(file) + " changed while the wheel was being built\n  fix: build it again");
    }
  }

  if (record.version.empty()) record.version = version_from(members);
  members.push_back({kInstalledRecord, record_text(record)});
  for (Member& member : members) member.name.insert(0, std::string(kInstalledFolder) + "/" + op.name + "/");
  Distribution distribution{distribution_of(op.name),
                            record.version,
                            "The op for opsmith.load(\"" + op.name + "\")",
                            platform_tag(request.platform, glibc_minor, has_outside_needs),
                            std::move(members),
                            license_files(op)};
  return {write_wheel(std::move(distribution), request.python, request.out), record, sources.size()};
}

}  // namespace opsmith
