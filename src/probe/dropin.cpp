#include "probe/dropin.hpp"

#include "os/error.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"
#include "os/text.hpp"
#include "probe/python.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// A later .pth file may be the one that puts opsmith or DeepSpeed on the path. Python looks for sitecustomize when it
// has read them all, so this waits for that. It goes into a string, so it has no double quote or backslash.
constexpr const char* kStarter = R"(
import sys
sys._opsmith_dropin = 'Python never looked for sitecustomize'
class Starter:
 def find_spec(self, name, path=None, target=None):
  if name == 'sitecustomize':
   sys.meta_path.remove(self)
   try:
    import opsmith.deepspeed
    opsmith.deepspeed.enable()
    sys._opsmith_dropin = 'on'
   except Exception as error:
    sys._opsmith_dropin = repr(error)
sys.meta_path.insert(0, Starter())
if 'sitecustomize' in sys.modules: sys.meta_path[0].find_spec('sitecustomize')
)";

// It answers as probe_python's script does. An editable install has only its metadata in the user's site.
constexpr const char* kPlacesScript = R"(
import sys
sys.path[:] = [folder for folder in sys.path if folder]
import glob, os, site, sysconfig
own = [sysconfig.get_path("purelib")]
user = site.getusersitepackages() if site.ENABLE_USER_SITE else None
facts = []
try:
    from opsmith.deepspeed import enable
except Exception as error:
    facts.append(("problem", "%s: %s" % (type(error).__name__, error)))
if user:
    def has_opsmith(folder):
        return any(glob.glob(os.path.join(glob.escape(folder), name)) for name in ("opsmith", "opsmith-*.dist-info"))
    comes_first = sys.prefix == sys.base_prefix or not has_opsmith(own[0])
    own.insert(0 if has_opsmith(user) and comes_first else 1, user)
facts += [("own", os.path.abspath(folder)) for folder in own]
os.write(1, os.fsencode("".join("\0opsmith-%s=%s\0" % fact for fact in facts)))
os._exit(0)
)";

}  // namespace

std::string dropin_file_content() {
  // Python reads a virtual environment's .pth files twice.
  return "import sys; hasattr(sys, '_opsmith_dropin') or exec(\"" + join(split(kStarter, "\n"), "\\n") + "\", {})\n";
}

DropinPlaces probe_dropin_places(const fs::path& python) {
  const Answer answer = ask_all({{to_utf8(python), "-c", kPlacesScript}}, kProbePatience)[0];
  DropinPlaces places{.import_problem = join(facts_in(answer.output, "problem"), " ")};
  for (const std::string& folder : facts_in(answer.output, "own")) {
    places.its_own.push_back(path_from_utf8(folder) / kDropinFileName);
  }
  if (places.its_own.empty()) {
    throw Error(to_utf8(python) + " does not say where its site-packages is" +
                (answer.failure.empty() ? "" : ": it " + answer.failure) +
                "\n  fix: name a working Python 3.10 or newer with --python");
  }
  places.target = places.its_own.front();
  return places;
}

std::string deepspeed_version(const std::vector<fs::path>& site_folders) {
  for (const fs::path& site : site_folders) {
    for (const fs::path& folder : list_folder(site)) {
      if (!to_utf8(folder.filename()).starts_with("deepspeed")) continue;
      for (const char* file : {"METADATA", "PKG-INFO"}) {
        const std::string metadata = read_if_there(folder / file);
        if (field_of(metadata, "Name") == "deepspeed") return field_of(metadata, "Version").value_or("");
      }
    }
  }
  return {};
}

}  // namespace opsmith
