// What differs between Linux and Windows.
#pragma once

#include <cstdint>
#include <memory>

#include "file.hpp"

namespace opsmith::async_io {

// Writing creates the file, for its owner alone, and never truncates it. Throws OpError, which names the file.
// `whole_pages` says that the transfer has no unaligned end, which may make opening quicker.
std::unique_ptr<File> open_file(const char* path, Direction direction, bool whole_pages = false);

// The file of a descriptor (on Windows, a HANDLE) that is open for writing. The caller may close its own at once.
std::unique_ptr<File> borrow_file(int64_t descriptor);

// A page, which is a multiple of any drive's sector.
int64_t direct_alignment();

// How many files one queue may hold open, and leave most of the process's descriptors to others.
int64_t max_open_files();

int64_t process_id();

// Leaves signals to the program's own threads. Under `ulimit -f`, a write then fails and does not kill the process.
void block_signals_in_this_thread();

// Keeps memory out of swap. False if the system's limit forbids it.
bool lock_memory(void* data, int64_t size);
void unlock_memory(void* data, int64_t size);

}  // namespace opsmith::async_io
