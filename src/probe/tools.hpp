// Every compiler and CUDA toolkit on the machine, broken ones included.
#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "os/process.hpp"
#include "probe/platform.hpp"
#include "probe/version.hpp"

namespace opsmith {

struct Compiler {
  std::string origin{};    // "CXX=clang++" or "/usr/bin/g++"
  std::string variable{};  // the one that names it, if any: "CXX" or "CUDAHOSTCXX"
  std::string problem{};   // why it does not run; if so, the fields below mean nothing
  Command command{};       // more than one word for "ccache g++"
  std::string version{};   // the first line of --version
  std::string family{};    // "gcc", "clang", "msvc", or empty for any other
  Version number{};
  std::string processor{};  // that it makes code for, spelt as in Platform
  int glibc_minor = 0;      // of the headers that it reads, which need not be the running glibc's; 0 under another libc
  int libstdcxx = 0;        // the gcc release whose C++ headers it reads; 0 under another library
  bool has_static_runtime = false;
  std::string system = "linux";                    // that it makes code for, spelt as in Platform
  std::map<std::string, std::string> variables{};  // what must be set to run it, as vcvars does for MSVC
  int min_cuda = 0;  // the oldest toolkit that MSVC's library takes, as Toolkit::version; 0 if it does not say
};

struct Toolkit {
  std::string origin{};
  std::string variable{};  // "CUDA_HOME" or "CUDA_PATH"
  std::string problem{};   // why it cannot compile, such as a missing part
  std::filesystem::path nvcc{};
  std::string kind{};  // "installer", "debian", "conda" or "pypi"
  int version = 0;     // as Driver::cuda_version
  std::vector<int> capabilities{};
  int max_gcc = 0;  // the newest major versions that its crt/host_config.h accepts; 0 if it does not say
  int max_clang = 0;
  std::filesystem::path static_runtime{};  // empty if the toolkit has none
  // Its shared libraries, by the linker's name: "curand" gives ".../libcurand.so.10", with or without a libcurand.so.
  std::map<std::string, std::filesystem::path> libraries{};
  int min_msvc = 0;  // the range of _MSC_VER that its crt/host_config.h accepts; 0 if it does not say
  int max_msvc = 0;
};

struct Tools {
  std::vector<Compiler> compilers{};
  std::vector<Toolkit> toolkits{};
};

// kFirstCompilers is the start of kCompilers' list, at a fraction of its cost: those that variables name, and one more.
enum class Search { kFirstCompilers, kCompilers, kCompilersAndToolkits };

inline constexpr std::chrono::milliseconds kProbePatience{10'000};

// Those that variables name come first, then those on PATH, then the rest. A compiler that both variables name is
// listed for each; otherwise nothing is listed twice. Toolkits are also sought in `site_folders`, Python's folders of
// packages, and in the one that holds opsmith. The tools are asked side by side, and one that hangs costs a time-out.
// `platform` is that of the machine, not of what is to be built.
Tools probe_tools(Search search, const std::vector<std::filesystem::path>& site_folders = {},
                  std::chrono::milliseconds patience = kProbePatience, const Platform& platform = host_platform());

}  // namespace opsmith
