#include "wheel/project.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "os/files.hpp"
#include "probe/python.hpp"
#include "wheel/build_files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// Prints the build requirements, and each module that setup.py imports, itself or through the project's own modules.
// pip has a copy of packaging, and of tomli for Python 3.10.
constexpr const char* kReadProject = R"py(
import ast, os, pathlib, sys, warnings
sys.path.append(sys.argv[1])
from pip._vendor.packaging.requirements import Requirement
if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib
say = lambda *fact: os.write(1, ("\0opsmith-%s=%s\0" % fact).encode(errors="replace"))
root = pathlib.Path(sys.argv[2])
try:
    file = root / "pyproject.toml"
    table = tomllib.loads(file.read_text("utf-8-sig")) if file.is_file() else {}
    for text in table.get("build-system", {}).get("requires", ["setuptools", "wheel"]):
        requirement = Requirement(text)
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            say("name", requirement.name)
            say("requirement", text)
except (AttributeError, OSError, TypeError, ValueError) as error:
    say("fault", error)

warnings.simplefilter("ignore")
files = [root / "setup.py"]
for file in files:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError):
        continue  # the build will say what is wrong, if it gets there
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else []:
            parts = "{}.{}".format(getattr(node, "module", None) or "", alias.name).strip(".").split(".")
            level = getattr(node, "level", 0)
            if level == 0:
                say("import", parts[0])
            place = file.joinpath(*[".."] * level) if level else root
            for part in parts:
                place = pathlib.Path(os.path.normpath(place / part))
                own = [place / "__init__.py", place.with_name(part + ".py")]
                files += [one for one in own if one not in files and os.path.isfile(one)]
)py";

}  // namespace

bool is_python_project(const fs::path& folder) {
  return is_file(folder / "setup.py") || is_file(folder / "pyproject.toml");
}

Project read_project(const fs::path& folder, const Overlay& overlay) {
  const Finished read = overlay.run(overlay.script(kReadProject, {to_utf8(fs::absolute(folder))}));
  if (read.status != 0) throw Error("Python cannot read the project in " + to_utf8(folder) + ":\n" + gist_of(read));
  if (const auto faults = facts_in(read.output, "fault"); !faults.empty()) {
    throw Error(to_utf8(folder / "pyproject.toml") + " is malformed: " + faults[0]);
  }
  const auto is_cuda = [](const fs::path& file) { return file.extension() == ".cu"; };
  Project project{.folder = folder, .has_cuda_sources = std::ranges::any_of(own_files(folder), is_cuda)};
  const std::vector<std::string> names = facts_in(read.output, "name");
  const std::vector<std::string> requirements = facts_in(read.output, "requirement");
  for (size_t index = 0; index < requirements.size(); ++index) {
    if (distribution_name(names.at(index)) == "torch") {
      project.requires_torch = true;
    } else {
      project.build_tools.push_back(requirements[index]);
    }
  }
  project.builds_against_torch = project.requires_torch || cmake_needs_torch(folder) ||
                                 std::ranges::count(facts_in(read.output, "import"), "torch") > 0;
  return project;
}

std::string distribution_name(std::string_view name) { return join(split(lower_case(std::string(name)), "-_."), "-"); }

}  // namespace opsmith
