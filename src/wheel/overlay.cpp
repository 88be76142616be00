#include "wheel/overlay.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "os/files.hpp"
#include "probe/python.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// Its arguments are the new folder, then the user's folders of packages. ensurepip's wheel is unpacked, since
// Python would compile it anew for each run.
constexpr const char* kMakeEnvironment = R"py(
import sys
sys.path[:] = [folder for folder in sys.path if folder]
import glob, importlib.util, os, subprocess, venv, zipfile
builder = venv.EnvBuilder(symlinks=os.name != "nt")
builder.create(sys.argv[1])
python = builder.ensure_directories(sys.argv[1]).env_exe
ask = "import os, sysconfig; os.write(1, os.fsencode(sysconfig.get_path('platlib')))"
packages = os.fsdecode(subprocess.check_output([python, "-I", "-c", ask]))
with open(os.path.join(packages, "outer.pth"), "w") as file:
    # pip isolates a build by reading this file again and hiding what that appends, so it must append every time.
    line = "import site, sys; sys.path.append({0!a}); site.addsitedir({0!a})\n"
    file.writelines(map(line.format, sys.argv[2:]))
facts = [("python", python), ("packages", packages)]
if importlib.util.find_spec("pip"):
    facts += [("pip", "-m"), ("pip", "pip")]
elif spec := importlib.util.find_spec("ensurepip"):
    wheels = glob.glob(os.path.join(glob.escape(os.path.dirname(spec.origin)), "_bundled", "pip-*.whl"))
    wheels += glob.glob("/usr/share/python-wheels/pip-*.whl")
    if wheels:
        zipfile.ZipFile(wheels[0]).extractall(os.path.join(sys.argv[1], "spare"))
        start = "import runpy, sys; sys.path.insert(0, %a); runpy.run_module('pip', None, '__main__', True)"
        facts += [("pip", "-c"), ("pip", start % os.path.join(sys.argv[1], "spare"))]
os.write(1, os.fsencode("".join("\0opsmith-%s=%s\0" % fact for fact in facts)))
)py";

}  // namespace

Overlay::Overlay(const Python& python, const fs::path& folder, Observer observer)
    : observer_(std::move(observer)),
      temporary_(folder / "tmp"),
      torch_pin_(folder / "torch.txt"),
      spare_pip_(folder / "env" / "spare") {
  make_folders(temporary_);
  Command make = {to_utf8(python.executable), "-c", kMakeEnvironment, to_utf8(folder / "env")};
  for (const fs::path& site : python.site_folders) make.push_back(to_utf8(site));
  const Finished made = run(make);
  for (const std::string& file : facts_in(made.output, "python")) interpreter_ = path_from_utf8(file);
  for (const std::string& site : facts_in(made.output, "packages")) packages_ = path_from_utf8(site);
  if (packages_.empty()) {
    throw Error(to_utf8(python.executable) + " cannot make a virtual environment:\n" + gist_of(made));
  }
  pip_ = facts_in(made.output, "pip");
  if (pip_.empty()) {
    throw Error(to_utf8(python.executable) +
                " has no pip\n  fix: uv pip install pip, or install your system's python3-pip");
  }
  pip_.insert(pip_.begin(), {to_utf8(interpreter_), "-I"});
  pip_.insert(pip_.end(), {"--disable-pip-version-check", "--no-input"});
  // PyPI's torch calls itself 2.11.0+cu130 and is installed as 2.11.0.
  const std::string version = python.torch ? python.torch->version.substr(0, python.torch->version.find('+')) : "";
  write_file(torch_pin_, version.empty() ? "" : "torch==" + version + "\n");
}

Command Overlay::pip(const std::vector<std::string>& arguments) const {
  Command command = pip_;
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

Command Overlay::pip_install(const std::vector<std::string>& arguments) const {
  // --no-user overrides a setting of the user's that would send the files elsewhere.
  Command command = pip({"install", "--no-user", "--no-compile", "--constraint", to_utf8(torch_pin_)});
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

Command Overlay::script(const char* code, const std::vector<std::string>& arguments) const {
  Command command = {to_utf8(interpreter_), "-I", "-c", code, to_utf8(spare_pip_)};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

Finished Overlay::run(const Command& command) const {
  ProcessGroup group(temporary_);
  group.start(0, command);
  while (true) {
    if (auto finished = group.wait_for_any(Observer::kInterval)) return std::move(*finished);
    observer_.stop_if_cancelled();
  }
}

std::string file_url(const fs::path& path) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/:._-";
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  // pip would fold ".." away without regard to links.
  const std::u8string text =
      (is_file(path) ? fs::canonical(path.parent_path()) / path.filename() : fs::canonical(path)).generic_u8string();
  std::string url = text.starts_with(u8'/') ? "file://" : "file:///";
  for (const size_t byte : text) {
    const auto letter = static_cast<char>(byte);
    if (kPlain.find(letter) != std::string_view::npos) {
      url += letter;
    } else {
      url += {'%', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  return url;
}

std::string gist_of(const Finished& pip) {
  constexpr std::ptrdiff_t kMostLines = 8;
  constexpr size_t kLongestLine = 300;
  const std::vector<std::string> lines = split(pip.output, "\r\n");
  auto first = std::find_if(lines.begin(), lines.end(), [](const auto& line) { return line.starts_with("ERROR:"); });
  if (first == lines.end()) first -= std::min(kMostLines, std::ssize(lines));
  std::vector<std::string> gist(first, first + std::min(kMostLines, lines.end() - first));
  for (std::string& line : gist) line = "  " + line.substr(0, kLongestLine);
  return gist.empty() ? "  it ended with status " + std::to_string(pip.status) : join(gist, "\n");
}

}  // namespace opsmith
