#include <algorithm>

#include "base/text.hpp"
#include "cli/machine_text.hpp"
#include "cli/report.hpp"

namespace opsmith::cli {
namespace {

using Strings = std::vector<std::string>;

// Most ops share their troubles, and the report has one screen.
void add_once(Strings& paragraphs, const std::string& paragraph) {
  if (std::find(paragraphs.begin(), paragraphs.end(), paragraph) == paragraphs.end()) paragraphs.push_back(paragraph);
}

std::string ops_table(const std::vector<OpState>& ops) {
  Rows rows;
  for (const OpState& op : ops) {
    rows.push_back({op.name, name_of(op.backend), name_of(op.status), op.reason.substr(0, op.reason.find('\n'))});
  }
  return as_table(rows);
}

std::string pairs_table(const std::vector<PairVerdict>& pairs) {
  Rows rows = {{"toolkit", "host compiler", "verdict"}};
  for (const PairVerdict& pair : pairs) {
    rows.push_back({pair.toolkit.origin, pair.compiler.origin, pair.problem.empty() ? "works" : pair.problem});
  }
  return as_table(rows);
}

}  // namespace

std::string report_as_text(const Report& report) {
  Rows machine = machine_as_rows(report.machine, report.verbose);
  machine.insert(machine.begin(), {"opsmith", OPSMITH_VERSION});
  Strings paragraphs = {as_table(machine)};
  if (!report.pairs.empty()) paragraphs.push_back(pairs_table(report.pairs));
  paragraphs.push_back(ops_table(report.ops));

  Strings notes;
  for (const OpState& op : report.ops) {
    for (const std::string& note : op.notes) add_once(notes, "note: " + note);
    const bool says_more = !op.fix.empty() || op.reason.find('\n') != std::string::npos;
    if (says_more) add_once(paragraphs, op.reason + (op.fix.empty() ? "" : "\n  fix: " + op.fix));
  }
  if (!notes.empty()) paragraphs.push_back(join(notes, "\n"));
  return join(paragraphs, "\n\n");
}

}  // namespace opsmith::cli
