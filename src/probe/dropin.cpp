#include "probe/dropin.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"
#include "probe/python.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// A later .pth file may be the one that puts opsmith or DeepSpeed on the path. Python looks for sitecustomize when it
// has read them all, so this waits for that. It goes into a string, so it has no double quote or backslash.
//
// The file is not in opsmith's RECORD, since an upgrade would then delete it and switch the drop-in off. It removes
// itself when opsmith's metadata has gone: as pip exits, or else at the next start. During an upgrade, pip keeps the
// old metadata under a name that starts with ~.
constexpr const char* kStarter = R"(
import atexit, os, sys
sys._opsmith_dropin = 'Python never looked for sitecustomize'
def own_file():
 return next(filter(os.path.isfile, (os.path.join(folder, name) for folder in sys.path)), name)
def leave_if_uninstalled():
 try:
  file = own_file()
  if not beside_metadata or any(each[1:].startswith('psmith-') for each in os.listdir(os.path.dirname(file))):
   return False
  os.remove(file)
 except OSError:
  return False
 print('opsmith was uninstalled, so its DeepSpeed drop-in is off: removed', file, file=sys.stderr)
 return True
class Starter:
 def find_spec(self, name, path=None, target=None):
  if name == 'sitecustomize':
   sys.meta_path.remove(self)
   try:
    import opsmith.deepspeed
    opsmith.deepspeed.enable()
    sys._opsmith_dropin = 'on'
    atexit.register(lambda: 'pip' in sys.modules and leave_if_uninstalled())
   except Exception as error:
    sys._opsmith_dropin = repr(error)
    if leave_if_uninstalled():
     sys._opsmith_dropin = ''
    else:
     print('warning: the DeepSpeed drop-in is enabled, but opsmith does not start:', repr(error), file=sys.stderr)
     print('  fix: install its wheel or checkout again, or delete', own_file(), file=sys.stderr)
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

std::string dropin_file_content(const fs::path& folder) {
  const bool beside_metadata = std::ranges::any_of(
      list_folder(folder), [](const fs::path& each) { return to_utf8(each.filename()).starts_with("opsmith-"); });
  const std::string globals =
      std::string("dict(name='") + kDropinFileName + "', beside_metadata=" + (beside_metadata ? "True" : "False") + ")";
  // Python reads a virtual environment's .pth files twice.
  return "import sys; hasattr(sys, '_opsmith_dropin') or exec(\"" + join(split(kStarter, "\n"), "\\n") + "\", " +
         globals + ")\n";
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
