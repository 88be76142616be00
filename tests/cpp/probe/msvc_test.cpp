#include "probe/fake_windows.hpp"

namespace opsmith {
namespace {

using Names = std::vector<std::string>;

constexpr const char* kVswhere = "Program Files (x86)/Microsoft Visual Studio/Installer/vswhere.exe";

// cmd splits "-vcvars_ver=14.44" into two arguments.
constexpr const char* kVcvarsall =
    "@echo off\r\necho ** Developer Command Prompt\r\n"
    "set \"VSCMD_ARG_TGT_ARCH=%1\"\r\nset \"VCToolsVersion=%3\"\r\n"
    "set \"SEEN_INSTANCE=[%VSINSTALLDIR%]\"\r\n"
    "set \"Path=%~dp0../../Tools/MSVC/%3/bin/Hostx64/x64;%PATH%\"\r\n"
    "set \"INCLUDE=%~dp0../../Tools/MSVC/%3/include;%KITS%\"\r\n"
    "set \"LIB=%~dp0../../Tools/MSVC/%3/lib;%KITS%\"\r\n";

class Msvc : public FakeWindows {
 protected:
  void SetUp() override {
    FakeWindows::SetUp();
    for (const char* name : {"kits/corecrt.h", "kits/kernel32.lib"}) write(name);
    set("KITS", at("kits"));
  }

  static std::string cl_of(const std::string& instance, const std::string& version) {
    return instance + "/VC/Tools/MSVC/" + version + "/bin/Hostx64/x64/cl.exe";
  }

  // Its cl names a processor only if it is run in vcvars' environment.
  void toolset(const std::string& instance, const std::string& version) {
    write(instance + "/VC/Auxiliary/Build/vcvarsall.bat", kVcvarsall);
    for (const char* name : {"/include/vcruntime.h", "/lib/libcpmt.lib"}) {
      write(instance + "/VC/Tools/MSVC/" + version + name);
    }
    tool(cl_of(instance, version), "|Microsoft (R) C/C++ Optimizing Compiler Version 19" + version.substr(2) +
                                       " for %VSCMD_ARG_TGT_ARCH%\n|usage: cl [ option... ]\n");
    if (instances_.find(at(instance)) == std::string::npos) instances_ += "-utf8|" + at(instance) + "\n";
    tool(kVswhere, instances_);
  }

  static Compiler first() { return probe(Search::kFirstCompilers).compilers.at(0); }

 private:
  std::string instances_;
};

TEST_F(Msvc, FactsComeFromTheCompilerAndItsLibrary) {
  toolset("VS", "14.44.35207");
  write("VS/VC/Tools/MSVC/14.44.35207/include/yvals_core.h",
        "_EMIT_STL_ERROR(STL1002, \"Unexpected compiler version, expected CUDA 12.4 or newer.\");");
  const Compiler cl = first();
  EXPECT_EQ(cl.problem, "");
  EXPECT_EQ(cl.command, Names{at(cl_of("VS", "14.44.35207"))});
  EXPECT_EQ(cl.family, "msvc");
  EXPECT_EQ(cl.number, (Version{19, 44, 35207}));
  EXPECT_EQ(cl.system + " " + cl.processor, "windows x86_64");
  EXPECT_EQ(cl.min_cuda, 12040);
  EXPECT_TRUE(cl.has_static_runtime);
  EXPECT_TRUE(cl.variables.at("PATH").ends_with("14.44.35207/bin/Hostx64/x64;" + at("bin")));
  for (const char* name : {"KITS", "OPSMITH_VCVARS", "Path"}) EXPECT_FALSE(cl.variables.contains(name)) << name;
}

TEST_F(Msvc, EveryToolsetOfEveryInstanceComesNewestFirstAndBeforeMingw) {
  toolset("Community", "14.29.30133");
  toolset("Community", "14.44.35207");
  toolset("BuildTools", "14.39.33519");
  write("Community/VC/Tools/MSVC/14.16.27023/lib/leftover.lib");
  tool("bin/g++.exe", "-dM|#define __cplusplus 1\n-dM|#define __GNUC__ 13\n-dM|#define _WIN32 1\n");
  Names found;
  for (const Compiler& compiler : probe(Search::kCompilers).compilers) {
    found.push_back(compiler.problem + compiler.system + " " + compiler.family + " " + name_of(compiler.number));
    if (compiler.family != "msvc") continue;
    EXPECT_EQ(compiler.variables.at("VCTOOLSVERSION").substr(2), name_of(compiler.number).substr(2));
  }
  EXPECT_EQ(found, (Names{"windows msvc 19.44.35207", "windows msvc 19.39.33519", "windows msvc 19.29.30133",
                          "windows gcc 13.0.0"}));
  EXPECT_EQ(probe(Search::kFirstCompilers).compilers.size(), 1U);
}

TEST_F(Msvc, AnOddPathStaysText) {
  const std::string instance = "R&D (x86) \xc3\xa9\xe6\x97\xa5";
  toolset(instance, "14.44.35207");
  const Compiler cl = first();
  ASSERT_EQ(cl.problem, "");
  EXPECT_TRUE(cl.variables.at("INCLUDE").starts_with(at(instance)));
}

TEST_F(Msvc, AValueWithALineBreakIsLeftAlone) {
  toolset("VS", "14.44.35207");
  set("NOTES", "one\nSECRET=two");
  const Compiler cl = first();
  ASSERT_EQ(cl.problem, "");
  EXPECT_FALSE(cl.variables.contains("NOTES") || cl.variables.contains("SECRET"));
}

TEST_F(Msvc, CxxMayNameAToolsetThatVswhereDoesNotKnow) {
  toolset("my VS", "14.39.33519");
  std::filesystem::remove(path_at(kVswhere));
  set("CXX", at(cl_of("my VS", "14.39.33519")));
  const Compiler cl = first();
  ASSERT_EQ(cl.problem, "");
  EXPECT_EQ(cl.variable, "CXX");
  EXPECT_EQ(cl.variables.at("VCTOOLSVERSION"), "14.39.33519");
}

TEST_F(Msvc, ADeveloperPromptComesFirstAndDoesNotSteerTheOthers) {
  toolset("old", "14.29.30133");
  toolset("new", "14.44.35207");
  const std::string folder = "old/VC/Tools/MSVC/14.29.30133";
  set("PATH", at(folder + "/bin/Hostx64/x64"));
  set("VCToolsInstallDir", at(folder));
  set("VSINSTALLDIR", at("old"));
  set("VSCMD_ARG_TGT_ARCH", "x86");
  set("INCLUDE", at(folder + "/include") + ";" + at("kits"));
  set("LIB", at("kits"));
  const std::vector<Compiler> found = probe(Search::kCompilers).compilers;
  ASSERT_EQ(found.size(), 2U);
  EXPECT_EQ(found[0].problem + found[0].version, "MSVC 19.29.30133 for x86");
  EXPECT_EQ(found[0].processor, "x86");
  EXPECT_TRUE(found[0].variables.empty());
  EXPECT_EQ(found[1].variables.at("SEEN_INSTANCE"), "[]");
}

TEST_F(Msvc, ABannerInAnotherLanguageIsRead) {
  toolset("VS", "14.29.30133");
  write(cl_of("VS", "14.29.30133") + ".says",
        "|\xd3\xc3\xd3\xda ARM64 \xb5\xc4 Microsoft (R) C/C++ 19.29.30133.2 \xb0\xe6");
  const Compiler cl = first();
  EXPECT_EQ(cl.version, "MSVC 19.29.30133 for ARM64");
  EXPECT_EQ(cl.processor, "aarch64");
}

TEST_F(Msvc, ABannerNeedsNoPlainSpacesBetweenItsWords) {
  toolset("VS", "14.37.32822");
  for (const char* banner : {"|Microsoft (R) C/C++ \xeb\xb2\x84\xec\xa0\x84 19.37.32825(x64)",
                             "|Microsoft (R) C/C++ version\302\24019.37.32825.1 pour x64",
                             "|Microsoft (R) C/C++ version\37719.37.32825 pour x64"}) {
    write(cl_of("VS", "14.37.32822") + ".says", banner);
    EXPECT_EQ(first().version, "MSVC 19.37.32825 for x64") << banner;
  }
}

TEST_F(Msvc, EachFaultIsNamed) {
  EXPECT_TRUE(probe(Search::kCompilers).compilers.empty());
  toolset("VS", "14.44.35207");
  std::filesystem::remove(path_at("kits/kernel32.lib"));
  EXPECT_EQ(first().problem, "it has no Windows SDK: kernel32.lib is missing");
  std::filesystem::remove(path_at("kits/corecrt.h"));
  EXPECT_EQ(first().problem, "it has no Windows SDK: corecrt.h is missing");
  write(cl_of("VS", "14.44.35207") + ".says", "|Common Lisp");
  EXPECT_EQ(first().problem, "it does not answer as Microsoft's cl");
  write("VS/VC/Auxiliary/Build/vcvarsall.bat", "@echo off\r\necho [ERROR:vcvars.bat] No such toolset\r\necho bye\r\n");
  EXPECT_EQ(first().problem, "vcvarsall.bat did not set up toolset 14.44.35207: [ERROR:vcvars.bat] No such toolset");
  tool(kVswhere, "|Error 0x57\nexit|3");
  EXPECT_EQ(first().problem, "it failed with status 3: Error 0x57");
}

}  // namespace
}  // namespace opsmith
