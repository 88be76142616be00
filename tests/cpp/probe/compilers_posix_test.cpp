#include "probe/fake_machine.hpp"
#include "probe/tools.hpp"

namespace opsmith {
namespace {

using namespace std::chrono_literals;
using Names = std::vector<std::string>;

class Compilers : public FakeMachine {
 protected:
  void answering(const std::string& name, const std::string& macros) const {
    script(name, "case \"$*\" in *--version*) echo 'The banner'; echo more;; *-dM*) " + macros +
                     ";; *) echo libstdc++.a;; esac");
  }

  void gcc(const std::string& name, int major, const std::string& more = "") const {
    answering(name, "printf '#define %s\\n' '__cplusplus 201703L' '__GNUC_MINOR__ 3' '__GNUC__ " +
                        std::to_string(major) + "' " + more);
  }

  void clang(const std::string& name, int major) const {
    gcc(name, 4, "'__clang__ 1' '__clang_major__ " + std::to_string(major) + "'");
  }

  std::string problem_with(const std::string& setting, std::chrono::milliseconds patience = kProbePatience) {
    set("CXX", setting);
    return probe_tools(Search::kFirstCompilers, {}, patience).compilers.at(0).problem;
  }
};

TEST_F(Compilers, FactsComeFromThePreprocessor) {
  gcc("bin/g++", 13, "'__GNUC_PATCHLEVEL__ 1' '__aarch64__ 1' '__GLIBC_MINOR__ 28' '_GLIBCXX_RELEASE 12'");
  const Compiler compiler = probe_tools(Search::kCompilers).compilers.at(0);
  EXPECT_EQ(compiler.problem, "");
  EXPECT_EQ(compiler.version, "The banner");
  EXPECT_EQ(compiler.family, "gcc");
  EXPECT_EQ(compiler.number, (Version{13, 3, 1}));
  EXPECT_EQ(compiler.processor, "aarch64");
  EXPECT_EQ(compiler.glibc_minor, 28);
  EXPECT_EQ(compiler.libstdcxx, 12);
  EXPECT_FALSE(compiler.has_static_runtime);
}

TEST_F(Compilers, VariablesComeFirstThenPlainNamesThenTheNewest) {
  gcc("mine", 10);
  gcc("bin/g++-11", 11);
  link("bin/g++", "bin/g++-11");
  link("bin/c++", "bin/g++-11");
  clang("bin/clang++", 14);
  clang("bin/clang++-19", 19);
  gcc("bin/g++-9", 9);
  gcc("bin/g++-13", 13);
  gcc("bin/g++-mapper-server", 1);
  gcc("conda/bin/x86_64-conda-linux-gnu-g++", 12);
  set("CONDA_PREFIX", at("conda"));
  set("CXX", at("mine"));
  set("CUDAHOSTCXX", at("mine"));
  EXPECT_EQ(origins(probe_tools(Search::kCompilers).compilers),
            (Names{"CUDAHOSTCXX=mine", "CXX=mine", "bin/g++", "bin/clang++", "bin/g++-13",
                   "conda/bin/x86_64-conda-linux-gnu-g++", "bin/g++-9", "bin/clang++-19"}));
  EXPECT_EQ(origins(probe_tools(Search::kFirstCompilers).compilers),
            (Names{"CUDAHOSTCXX=mine", "CXX=mine", "bin/g++"}));
}

TEST_F(Compilers, LinksToCcacheAreDifferentCompilers) {
  gcc("ccache", 12);
  link("bin/g++", "ccache");
  link("bin/clang++", "ccache");
  EXPECT_EQ(origins(probe_tools(Search::kCompilers).compilers), (Names{"bin/g++", "bin/clang++"}));
}

TEST_F(Compilers, AVariableHoldsAPathWithSpacesOrSeveralWords) {
  clang("my tools/cxx", 17);
  gcc("bin/ccache", 12);
  set("CUDAHOSTCXX", at("my tools/cxx"));
  set("CXX", "ccache g++");
  const std::vector<Compiler> compilers = probe_tools(Search::kCompilers).compilers;
  EXPECT_EQ(compilers.at(0).command, Names{at("my tools/cxx")});
  EXPECT_EQ(compilers.at(0).family, "clang");
  EXPECT_EQ(compilers.at(0).number.major, 17);
  EXPECT_EQ(compilers.at(1).command, (Names{at("bin/ccache"), "g++"}));
}

TEST_F(Compilers, EachFaultIsNamed) {
  write("text");
  script("crash", "kill -s SEGV $$");
  script("silent", "");
  script("hung", "exec /bin/sleep 60");
  answering("gcc", "echo '<command-line>: fatal error: climits: No such file or directory'; exit 1");
  answering("clang", "echo \"fatal error: 'climits' file not found\"; exit 1");
  answering("c-only", "echo \"gcc: fatal error: cannot execute 'cc1plus': execvp: No such file\"; exit 1");
  EXPECT_EQ(problem_with("absent"), "no such program");
  EXPECT_EQ(problem_with(at("")), "it is a folder, not a program");
  EXPECT_EQ(problem_with(at("text")), "it is not executable");
  EXPECT_EQ(problem_with(at("crash")), "it crashed with signal 11");
  EXPECT_EQ(problem_with(at("silent")), "it does not answer as a C++ compiler");
  EXPECT_EQ(problem_with(at("hung"), 50ms), "it did not answer in time");
  EXPECT_EQ(problem_with(at("gcc")), "it has no C++ standard headers");
  EXPECT_EQ(problem_with(at("clang")), "it has no C++ standard headers");
  EXPECT_EQ(problem_with(at("c-only")), "it has no C++ front end (cc1plus)");
}

}  // namespace
}  // namespace opsmith
