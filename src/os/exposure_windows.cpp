#include "os/system_windows.hpp"
// These need <windows.h> first.
#include <aclapi.h>
#include <sddl.h>

#include <array>
#include <memory>

#include "base/text.hpp"
#include "os/exposure.hpp"
#include "os/windows_words.hpp"

namespace opsmith {

namespace fs = std::filesystem;
using namespace windows;

namespace {

using LocalMemory = std::unique_ptr<void, decltype(&LocalFree)>;

struct Crowd {
  std::string_view id;
  const char* name;
};

// Only these count. A right given to one account was given on purpose, and Windows gives some to its own services.
constexpr Crowd kCrowds[] = {{"S-1-1-0", "every user"},
                             {"S-1-5-11", "every signed-in user"},
                             {"S-1-5-4", "every interactive user"},
                             {"S-1-5-32-545", "the group Users"},
                             {"S-1-5-32-546", "the group Guests"}};

constexpr DWORD kTakingOver = GENERIC_ALL | WRITE_DAC | WRITE_OWNER | FILE_DELETE_CHILD;
constexpr DWORD kWriting = GENERIC_WRITE | FILE_WRITE_DATA | FILE_APPEND_DATA;

std::string id_of(PSID account) {
  wchar_t* text = nullptr;
  if (account == nullptr || !ConvertSidToStringSidW(account, &text)) return {};
  const LocalMemory owner(text, LocalFree);
  return narrow(text);
}

std::string own_id() {
  HANDLE raw = nullptr;
  OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &raw);
  const Handle token(raw);
  alignas(TOKEN_USER) std::array<char, sizeof(TOKEN_USER) + SECURITY_MAX_SID_SIZE> user{};
  DWORD size = 0;
  GetTokenInformation(token.get(), TokenUser, user.data(), static_cast<DWORD>(user.size()), &size);
  return id_of(reinterpret_cast<const TOKEN_USER*>(user.data())->User.Sid);
}

// Says nothing against a path that is missing, or whose file system keeps no rights.
class Rights {
 public:
  explicit Rights(const fs::path& path) {
    PSECURITY_DESCRIPTOR raw = nullptr;
    GetNamedSecurityInfoW(system_path(path).c_str(), SE_FILE_OBJECT,
                          OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION, &owner_, nullptr, &list_, nullptr,
                          &raw);
    memory_.reset(raw);
  }

  // People's accounts, local or of a domain. The one numbered 500 is the administrator's.
  bool belongs_to_another() const {
    const std::string owner = id_of(owner_);
    return (owner.starts_with("S-1-5-21-") || owner.starts_with("S-1-12-1-")) && !owner.ends_with("-500") &&
           owner != own_id();
  }

  // A crowd that has any of the rights: here, or in what is made inside.
  enum class Where { kHere, kInside };
  const Crowd* crowd_with(DWORD rights, Where where) const {
    void* item = nullptr;
    for (DWORD index = 0; list_ != nullptr && GetAce(list_, index, &item); ++index) {
      auto* grant = static_cast<ACCESS_ALLOWED_ACE*>(item);
      const BYTE flags = grant->Header.AceFlags;
      const bool applies = where == Where::kHere ? (flags & INHERIT_ONLY_ACE) == 0
                                                 : (flags & (OBJECT_INHERIT_ACE | CONTAINER_INHERIT_ACE)) != 0;
      if (grant->Header.AceType != ACCESS_ALLOWED_ACE_TYPE || !applies || (grant->Mask & rights) == 0) continue;
      const std::string id = id_of(&grant->SidStart);
      for (const Crowd& crowd : kCrowds) {
        if (crowd.id == id) return &crowd;
      }
    }
    return nullptr;
  }

 private:
  LocalMemory memory_{nullptr, LocalFree};
  PSID owner_ = nullptr;
  PACL list_ = nullptr;
};

std::optional<Exposure> judge(const fs::path& path, DWORD dangers) {
  const Rights rights(path);
  const std::string icacls = "icacls " + quote_argument(to_utf8(path));
  if (rights.belongs_to_another()) {
    return Exposure{path, "it belongs to another user", icacls + " /setowner *" + own_id()};
  }
  const Crowd* crowd = rights.crowd_with(dangers, Rights::Where::kHere);
  if (crowd == nullptr) return std::nullopt;
  return Exposure{path, std::string(crowd->name) + " can write to it",
                  icacls + " /inheritance:d\n    " + icacls + " /grant \"*" + own_id() + ":(OI)(CI)F\" /remove:g *" +
                      std::string(crowd->id)};
}

// Adding to a folder on the way harms nothing that is there already, and a drive cannot be removed.
std::optional<Exposure> judge_way_to(const fs::path& path) {
  std::optional<Exposure> first = judge(path, kTakingOver | kWriting | DELETE);
  for (fs::path step = path; step.has_relative_path();) {
    step = step.parent_path();
    if (auto exposure = judge(step, step.has_relative_path() ? kTakingOver | DELETE : kTakingOver)) first = exposure;
  }
  return first;
}

// With junctions and links followed, as far as the path exists.
fs::path real_path(const fs::path& path) {
  const Handle opened = open_file(path, 0, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
  if (!opened) return path.has_relative_path() ? real_path(path.parent_path()) / path.filename() : path;
  const std::wstring real =
      text_from([&](wchar_t* text, DWORD room) { return GetFinalPathNameByHandleW(opened.get(), text, room, 0); });
  return real.empty() ? path : path_from_utf8(without_long_prefix(narrow(real)));
}

}  // namespace

std::optional<Exposure> find_exposure(const fs::path& path) {
  const fs::path whole = path_from_utf8(without_long_prefix(narrow(system_path(path))));
  if (auto exposure = judge_way_to(whole)) return exposure;
  const fs::path real = real_path(whole);
  return real == whole ? std::nullopt : judge_way_to(real);
}

// A folder made at the top of a drive would otherwise inherit every signed-in user's right to change it.
DWORD windows::make_own_folder(const fs::path& folder) {
  SECURITY_ATTRIBUTES attributes{sizeof attributes, nullptr, FALSE};
  const Rights parent(folder.has_parent_path() ? folder.parent_path() : fs::path("."));
  if (parent.crowd_with(kTakingOver | kWriting | DELETE, Rights::Where::kInside) != nullptr) {
    // Nothing inherited; all rights for this user, the system and administrators; other users may read and run.
    const std::wstring rights =
        widen("D:P(A;OICI;FA;;;" + own_id() + ")(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;0x1200a9;;;BU)");
    if (!ConvertStringSecurityDescriptorToSecurityDescriptorW(rights.c_str(), SDDL_REVISION_1,
                                                              &attributes.lpSecurityDescriptor, nullptr)) {
      return GetLastError();
    }
  }
  const LocalMemory owner(attributes.lpSecurityDescriptor, LocalFree);
  const std::wstring name = system_path(folder);
  return CreateDirectoryW(name.c_str(), &attributes) ? ERROR_SUCCESS : GetLastError();
}

}  // namespace opsmith
