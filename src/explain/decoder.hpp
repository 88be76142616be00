// A log's bytes as text, a block at a time.
#pragma once

#include <string>
#include <string_view>

namespace opsmith::explain {

// UTF-16 becomes UTF-8. Anything else passes as it is: the rules key on ASCII, which every code page shares. So does
// all that follows once a UTF-16 log goes on in 8 bits, as when PowerShell began it and cmd appended to it.
class Decoder {
 public:
  // Each block but the last has an even size. The view lasts until the next call. Throws Error if the first block is
  // not text.
  std::string_view decode(std::string_view block);

 private:
  enum class Encoding { kUndecided, kBytes, kLittleEndian, kBigEndian };

  std::string_view begin(std::string_view block);
  std::string_view from_utf16(std::string_view block);

  Encoding encoding_ = Encoding::kUndecided;
  char32_t high_surrogate_ = 0;
  std::string text_;
};

// Valid UTF-8 on one line, with no control character and nothing that reorders text on the screen.
std::string presentable(std::string_view text);

}  // namespace opsmith::explain
