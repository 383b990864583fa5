// What PyTorch asks of an accelerator by name: generators, pinned memory, storage resizing.
#pragma once

#include <map>
#include <string>

namespace npu {

void install_hooks();

// Of the CPU engine's pinned memory, under the keys of `host_memory_stats`.
std::map<std::string, int64_t> pinned_statistics();
void reset_pinned_statistics(bool peaks);
// Makes the program's own memory count as pinned. False if some of it does already.
bool register_pinned(const char* start, size_t nbytes);
// False unless `register_pinned` was given this address.
bool unregister_pinned(const char* start);

}  // namespace npu
