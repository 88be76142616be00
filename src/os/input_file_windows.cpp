// The file is not shared for writing, so nobody can change it while it is open.
#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/input_file.hpp"
#include "os/system_windows.hpp"

namespace opsmith {

struct InputFile::State {
  windows::Handle file;
};

InputFile::InputFile(const std::filesystem::path& file) : path_(file), state_(std::make_unique<State>()) {
  const std::string failure = "cannot read " + to_utf8(file);
  const std::wstring name = windows::system_path(file);
  const HANDLE raw = CreateFileW(name.c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr,
                                 OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  if (raw == INVALID_HANDLE_VALUE) windows::throw_system_error(failure, GetLastError());
  state_->file = windows::Handle(raw);
  BY_HANDLE_FILE_INFORMATION facts{};
  if (GetFileType(raw) != FILE_TYPE_DISK || !GetFileInformationByHandle(raw, &facts) ||
      (facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0) {
    throw Error(failure + ": it is a folder, a pipe or a device, not a plain file");
  }
  size_ = uint64_t{facts.nFileSizeHigh} << 32 | facts.nFileSizeLow;
}

InputFile::~InputFile() = default;

void InputFile::read(uint64_t offset, size_t bytes, void* to) const {
  for (size_t done = 0; done < bytes;) {
    OVERLAPPED place{};
    place.Offset = static_cast<DWORD>(offset + done);
    place.OffsetHigh = static_cast<DWORD>((offset + done) >> 32);
    const auto wanted = static_cast<DWORD>(std::min(bytes - done, size_t{1} << 30));
    DWORD count = 0;
    if (!ReadFile(state_->file.get(), static_cast<char*>(to) + done, wanted, &count, &place)) {
      const DWORD code = GetLastError();
      if (code != ERROR_HANDLE_EOF) windows::throw_system_error("cannot read " + to_utf8(path_), code);
    }
    if (count == 0) throw Error(to_utf8(path_) + " was cut short while it was read");
    done += count;
  }
}

bool InputFile::has_changed() const { return false; }

}  // namespace opsmith
