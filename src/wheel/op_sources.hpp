// The files of an op's folder that go in its wheel. Each is named from that folder.
#pragma once

#include <vector>

#include "build/folders.hpp"
#include "build/manifest.hpp"
#include "build/observer.hpp"
#include "wheel/packing.hpp"

namespace opsmith {

// The manifest and what its builds read, and nothing else that lies there. None, with a note, if they could not be
// built from inside the wheel.
std::vector<Member> op_sources(const Folders& folders, const Manifest& op, const Observer& observer);

// LICENSE, NOTICE and their like.
std::vector<Member> license_files(const Manifest& op);

}  // namespace opsmith
