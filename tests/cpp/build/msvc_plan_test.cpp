#include "base/text.hpp"
#include "build/entry.hpp"
#include "build/msvc_flags.hpp"
#include "build/run.hpp"
#include "build/scratch.hpp"
#include "build/trial.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

namespace fs = std::filesystem;

constexpr Version kVisualStudio2022{19, 44, 0};

Platform windows() { return {"windows", "x86_64"}; }

std::string for_cl(const std::string& flags, const Version& cl = kVisualStudio2022) {
  return join(flags_for_cl(split(flags, " "), cl), " ");
}

TEST(MsvcFlags, SayWhatGccsDo) {
  EXPECT_EQ(for_cl("-std=c++20 -O3 -fno-math-errno -Wall -Wshadow -O0 -Wextra -Werror"), "/std:c++20 /Od /W4 /WX");
  EXPECT_EQ(for_cl("-mavx512f -mfma -mavx -D A=1 -UB -isystem x -include y.h /GS-"),
            "/arch:AVX512 /DA=1 /UB /Ix /FIy.h /GS-");
  EXPECT_EQ(for_cl("-MD -ffp-contract=off"), "");
  EXPECT_EQ(for_cl("-ffp-contract=off", {19, 29, 0}), "/fp:strict");
  EXPECT_EQ(join(flags_for_link(split("-fopenmp -L a -lz -lm -Wl,/DEBUG -Xlinker /MAP", " ")), " "),
            "/LIBPATH:a z.lib /DEBUG /MAP");
  EXPECT_EQ(
      join(flags_for_nvcc_with_cl(split("-lineinfo -Xcompiler -fPIC,-Wall,-lz -Xlinker /MAP -Xcompiler=-fopenmp", " "),
                                  kVisualStudio2022),
           " "),
      "-lineinfo -Xcompiler=/W3 -Xcompiler=/openmp");
}

TEST(MsvcFlags, AreRefusedByNameWhenThereIsNoCounterpart) {
  for (const std::string flag : {"-march=native", "-fwrapv", "-Wa,-x", "-fsanitize=thread"}) {
    EXPECT_TRUE(fails_saying("no counterpart of the flag " + flag, [&] { for_cl(flag); }));
  }
  EXPECT_TRUE(fails_saying("has no value", [] { for_cl("-D"); }));
  EXPECT_TRUE(fails_saying("-Wl,-z,now", [] { flags_for_link({"-Wl,-z,now"}); }));
}

class WindowsPlan : public testing::Test {
 protected:
  WindowsPlan() {
    op.backends[Backend::kCpu].sources = {"op.cpp"};
    op.backends[Backend::kCpu].simd_sources = {"k.cpp"};
    op.backends[Backend::kCuda].sources = {"k.cu"};
    op.backends[Backend::kCuda].defines = {"TEXT=\"a&b %PATH%\"", "N=1"};
  }

  Blueprint blueprint(Backend backend) const {
    return make_blueprint({"/include", "/ops", "", ""}, op, backend, windows());
  }
  Plan plan_for(Backend backend, const fs::path& scratch = "/s") const {
    return make_plan(blueprint(backend), toolchain, scratch);
  }

  static std::string line_of(const Step& step) {
    std::string line = join(step.command, "|");
    std::replace(line.begin(), line.end(), '\\', '/');
    return line;
  }

  Manifest op{"x", "/my op", {}};
  Toolchain toolchain{.compiler = {.command = {"/V S/cl.exe"}, .family = "msvc", .number = kVisualStudio2022},
                      .toolkit = {.nvcc = "/C 12/nvcc.exe", .static_runtime = "/C 12/lib/cudart_static.lib"},
                      .architectures = parse_architectures("9.0")};
};

TEST_F(WindowsPlan, CompilesAndLinksWithCl) {
  op.backends[Backend::kCpu].libraries = {"m", "ws2_32"};
  const Plan plan = plan_for(Backend::kCpu);
  EXPECT_EQ(
      line_of(plan.compiles[2]),
      "/V S/cl.exe|/nologo|/EHsc|/MT|/utf-8|/Zc:preprocessor|/Zc:__cplusplus|/bigobj|/wd4756|/std:c++20|/O2|"
      "/arch:AVX2|/I/my op|/I/include|/I/ops|/DNOMINMAX|/D_USE_MATH_DEFINES|/DOPSMITH_ISA=avx2|"
      "/DOPSMITH_SIMD_AVX2|/c|/Tp/my op/k.cpp|/Fo/s/opsmith_unit_2.obj|/sourceDependencies|/s/opsmith_unit_2.json");
  EXPECT_EQ(line_of(plan.compiles[1]).find("/arch"), std::string::npos);
  EXPECT_NE(line_of(plan.compiles[3]).find("/O2|/arch:AVX512|/I"), std::string::npos);
  EXPECT_EQ(line_of(plan.link),
            "/V S/cl.exe|/nologo|/LD|/MT|/Fe/s/op.dll|/s/opsmith_unit_0.obj|/s/opsmith_unit_1.obj|"
            "/s/opsmith_unit_2.obj|/s/opsmith_unit_3.obj|/link|/INCREMENTAL:NO|/OPT:REF|/OPT:NOICF|/Brepro|ws2_32.lib");
}

TEST_F(WindowsPlan, ShowsNvccNoTextOfTheUser) {
  const Plan plan = plan_for(Backend::kCuda);
  const std::string line = line_of(plan.compiles[0]);
  EXPECT_TRUE(line.starts_with("/C 12/nvcc.exe|-ccbin|/V S/cl.exe|--use-local-env|")) << line;
  EXPECT_NE(line.find("|-Xcompiler=/MT|"), std::string::npos);
  EXPECT_NE(line.find("|-std=c++20|-O3|--expt-relaxed-constexpr|-gencode=arch=compute_90a,code=sm_90a|-DN=1|"),
            std::string::npos);
  EXPECT_EQ(line.find_first_of("%&"), std::string::npos);
  EXPECT_EQ(line.find("my op"), std::string::npos);
  EXPECT_EQ(plan.files.at(0).content, "#define TEXT \"a&b %PATH%\"\n#include \"k.cu\"\n");
  EXPECT_TRUE(line_of(plan.link).ends_with("|/LIBPATH:/C 12/lib|/C 12/lib/cudart_static.lib"));
  op.folder = "/a;b";
  EXPECT_TRUE(fails_saying("semicolon", [&] { plan_for(Backend::kCuda); }));
}

TEST_F(WindowsPlan, PutsALongLineInAFile) {
  op.backends[Backend::kCpu].defines = {R"(A="b c\")", R"(B=c:\d\)", "LONG=" + std::string(9000, 'x')};
  const Plan plan = plan_for(Backend::kCpu);
  EXPECT_EQ(line_of(plan.compiles[0]), "/V S/cl.exe|/nologo|@/s/opsmith_unit_0.rsp");
  const std::string& text = plan.files.at(0).content;
  EXPECT_TRUE(text.starts_with("\xEF\xBB\xBF\"/nologo\" "));
  const std::string expected = R"( "/DA=\"b c\\\"" "/DB=c:\d\\" "/DLONG=x)";
  EXPECT_NE(text.find(expected), std::string::npos);
}

TEST_F(WindowsPlan, GivesMingwStaticRuntimesAndUnalignedSpills) {
  toolchain.compiler = {.command = {"g++"}, .family = "gcc"};
  const Plan plan = plan_for(Backend::kCpu);
  EXPECT_NE(line_of(plan.compiles[2]).find("|-mavx2|-mfma|-mf16c|-Wa,-muse-unaligned-vector-move|"), std::string::npos);
  EXPECT_NE(line_of(plan.link).find("|-shared|-static|"), std::string::npos);
  EXPECT_EQ(plan.library.filename(), "op.dll");
}

TEST_F(WindowsPlan, RefusesASharedLibraryOfTheOps) {
  op.backends[Backend::kCpu].library_files = {"vendor/fast.dll"};
  EXPECT_TRUE(fails_saying("name a static library", [&] { blueprint(Backend::kCpu); }));
}

#ifndef _WIN32
// The stand-ins are shell scripts. Each writes its environment and arguments to its output, and the link joins those.
TEST_F(WindowsPlan, RunsWithTheCompilersEnvironment) {
  const Tree tree;
  const std::string script = R"sh(#!/bin/sh
for argument; do
  case $previous:$argument in -o:*) out=$argument ;; *:/F[oe]*) out=${argument#/F?} ;; esac
  previous=$argument
done
for argument; do case $argument in *.obj) [ ! -f "$argument" ] || cat "$argument" >>"$out" ;; esac; done
printf '%s|' "${0##*/}" "$INCLUDE" "$LIB" "$@" >>"$out"
echo source.cpp
)sh";
  for (const char* name : {"V S/cl", "C 12/nvcc"}) {
    tree.write(name, script);
    fs::permissions(tree / name, fs::perms::owner_all);
  }
  toolchain.compiler.command = {to_utf8(tree / "V S/cl")};
  toolchain.compiler.variables = {{"INCLUDE", "C:\\sdk"}, {"LIB", "C:\\libs"}};
  toolchain.toolkit.nvcc = tree / "C 12/nvcc";
  for (const auto& [backend, compile] :
       {std::pair(Backend::kCpu, "cl|C:\\sdk|C:\\libs|/nologo|/EHsc|"),
        std::pair(Backend::kCuda, "nvcc|/my op;/include;/ops;C:\\sdk|C:\\libs|-ccbin|")}) {
    const Tree scratch;
    const Plan plan = plan_for(backend, scratch / "");
    size_t lines = 0;
    run_plan(plan, "x", 2, {[&](const std::string& /*line*/) { ++lines; }});
    EXPECT_EQ(lines, plan.compiles.size() + 1) << "the echoed names are not passed on";

    write_entry(scratch / "entry", plan.library, "x", backend, toolchain);
    const Entry entry = read_entry(scratch / "entry").value_or(Entry());
    EXPECT_EQ(entry.library.filename(), std::string("x_") + name_of(backend) + ".dll");
    EXPECT_TRUE(is_intact(entry));
    const std::string record = read_file(entry.library);
    EXPECT_TRUE(record.starts_with(compile)) << record;
    EXPECT_NE(record.find("C:\\libs|/nologo|/LD|"), std::string::npos) << record;
  }
}
#endif

TEST(Scratch, OnWindowsIsShortAndPlain) {
  EXPECT_TRUE(suits_tools(R"(C:\Users\ANNA~1\Temp)", Backend::kCuda, windows()));
  EXPECT_TRUE(suits_tools(R"(C:\Users\A B)", Backend::kCpu, windows()));
  for (const char* path : {R"(C:\Users\A B)", R"(C:\100%)", R"(C:\a&b)"})
    EXPECT_FALSE(suits_tools(path, Backend::kCuda, windows())) << path;
  EXPECT_FALSE(suits_tools("C:\\Zo\xC3\xAB", Backend::kCpu, windows()));
  EXPECT_FALSE(suits_tools("C:\\" + std::string(200, 'a'), Backend::kCpu, windows()));
  EXPECT_FALSE(suits_tools("/a\\b", Backend::kCuda, {"linux", "x86_64"}));
}

TEST(Trial, FindsMsvcsFirstError) {
  EXPECT_EQ(first_error("op.cpp\r\nop.cpp(3): error C2065: 'x': undeclared identifier\r\n"),
            "op.cpp(3): error C2065: 'x': undeclared identifier");
}

}  // namespace
}  // namespace opsmith
